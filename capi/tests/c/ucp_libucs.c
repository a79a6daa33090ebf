/* What clients import from libucs. The test runs it beside C UCX's libucs, and on a machine that has none. */
#include "check.h"
#include <ucp/api/ucp.h>
#include <ucs/debug/log_def.h>

static char logged[256];

static ucs_log_func_rc_t on_log(const char *file, unsigned line, const char *function, ucs_log_level_t level,
                                const ucs_log_component_config_t *component, const char *format, va_list arguments)
{
    (void)file, (void)line, (void)function, (void)level, (void)component;
    vsnprintf(logged, sizeof logged, format, arguments);
    return UCS_LOG_FUNC_RC_STOP;
}

/* The argument says whose libucs to expect: `theirs` or `ours`. */
int main(int argc, char **argv)
{
    EQUAL(argc, 2);
    int is_theirs = !strcmp(argv[1], "theirs");
    CHECK(!strcmp(ucs_thread_mode_names[UCS_THREAD_MODE_SERIALIZED], "serialized"));
    CHECK(!strcmp(ucs_status_string(UCS_ERR_BUSY), is_theirs ? "Device is busy" : "Busy"));

    /* Theirs gives the message to the handler. Ours writes it to stderr. */
    int saved = dup(2), ends[2];
    EQUAL(pipe(ends), 0);
    dup2(ends[1], 2);
    ucs_log_component_config_t component = {UCS_LOG_LEVEL_WARN, "test", "*"};
    ucs_log_push_handler(on_log);
    ucs_log_dispatch("a.c", 1, "f", UCS_LOG_LEVEL_WARN, &component, "%s %d %.1f %d%d%d%d%d%d%d%d %.1f %lx", "text", -1, 0.5, 1, 2,
                     3, 4, 5, 6, 7, 8, 2.5, 1ul << 40);
    ucs_log_pop_handler();
    dup2(saved, 2);
    close(ends[1]);
    EQUAL(read(ends[0], logged, sizeof logged - 1) > 0, !is_theirs);
    CHECK(strstr(logged, "text -1 0.5 12345678 2.5 10000000000"));
    return 0;
}
