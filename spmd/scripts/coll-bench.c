/* The loops of rucx-coll-bench, on MPI. Usage: coll-bench COLLECTIVE BYTES CALLS */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BARRIER, BROADCAST, ALLREDUCE, ALLTOALL, COLLECTIVES };
static const char *const names[] = {"barrier", "broadcast", "allreduce", "alltoall"};
static int collective, rank, size;
static size_t count;
static uint64_t *input, *output;

static uint64_t value(uint64_t call, int from, int to, size_t index) {
    return (from + 1) * (call + 1 + to * count + index);
}

static void check(uint64_t seen, uint64_t expected) {
    if (seen != expected) {
        fprintf(stderr, "wrong result\n");
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void run(uint64_t call, size_t stride) {
    switch (collective) {
    case BARRIER:
        MPI_Barrier(MPI_COMM_WORLD);
        break;
    case BROADCAST:
        for (size_t i = 0; i < count; i += stride) output[i] = value(call, rank, 0, i);
        MPI_Bcast(output, count, MPI_UINT64_T, call % size, MPI_COMM_WORLD);
        for (size_t i = 0; i < count; i += stride) check(output[i], value(call, call % size, 0, i));
        break;
    case ALLREDUCE:
        for (size_t i = 0; i < count; i += stride) output[i] = value(call, rank, 0, i);
        MPI_Allreduce(MPI_IN_PLACE, output, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
        for (size_t i = 0; i < count; i += stride)
            check(output[i], value(call, 0, 0, i) * (size * (size + 1) / 2));
        break;
    case ALLTOALL:
        for (int to = 0; to < size; to++)
            for (size_t i = 0; i < count; i += stride)
                input[to * count + i] = value(call, rank, to, i);
        MPI_Alltoall(input, count, MPI_UINT64_T, output, count, MPI_UINT64_T, MPI_COMM_WORLD);
        for (int from = 0; from < size; from++)
            for (size_t i = 0; i < count; i += stride)
                check(output[from * count + i], value(call, from, rank, i));
    }
}

int main(int argc, char **argv) {
    while (argc == 4 && collective < COLLECTIVES && strcmp(argv[1], names[collective])) collective++;
    if (argc != 4 || collective == COLLECTIVES) {
        fprintf(stderr, "usage: coll-bench barrier|broadcast|allreduce|alltoall BYTES CALLS\n");
        return 1;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    count = collective == BARRIER ? 0 : strtoull(argv[2], NULL, 10) / 8;
    uint64_t calls = strtoull(argv[3], NULL, 10);
    size_t blocks = collective == ALLTOALL ? size : 1, ends = count > 1 ? count - 1 : 1;
    input = calloc(count * blocks, 8);
    output = calloc(count * blocks, 8);

    run(0, 1);
    for (uint64_t call = 1; call <= calls / 10; call++) run(call, ends);
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (uint64_t call = 0; call < calls; call++) run(call, ends);
    double time = (MPI_Wtime() - began) * 1e6 / calls;
    run(calls, 1);
    MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0) printf("%s,%d,%zu,%s,%.3f\n", argv[1], size, count * 8, argv[3], time);
    return MPI_Finalize();
}
