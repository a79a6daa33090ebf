/* A job that is mostly start-up and shutdown. The argument varies which endpoints carry traffic. */
#include "check.h"
#include <mpi.h>

int main(int argc, char **argv)
{
    int rank, ranks, sum, variant = argc > 1 ? atoi(argv[1]) : 3;
    alarm(DEADLINE_SECONDS);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (variant & 1) {
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        EQUAL(sum, ranks * (ranks - 1) / 2);
    }
    if (variant & 2) {
        int length = variant & 4 ? 8 : 300000, previous = (rank + ranks - 1) % ranks;
        uint8_t *out = filled(length, rank), *in = calloc(length, 1);
        MPI_Sendrecv(out, length, MPI_BYTE, (rank + 1) % ranks, 0, in, length, MPI_BYTE, previous, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        CHECK(holds(in, length, previous));
        free(out);
        free(in);
    }
    return MPI_Finalize();
}
