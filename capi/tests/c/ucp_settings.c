/* Takes the file that `ucx_info -c -a` printed: UCX's own defaults, which must all be welcome. */
#include "check.h"
#include <ucp/api/ucp.h>

static void expect_printed(const ucp_config_t *config, const char *line, int expected)
{
    char *text;
    size_t length;
    FILE *stream = open_memstream(&text, &length);
    ucp_config_print(config, stream, NULL, UCS_CONFIG_PRINT_CONFIG);
    fclose(stream);
    EQUAL(strstr(text, line) != NULL, expected);
    free(text);
}

static void every_printed_default_is_taken(const char *path)
{
    ucp_config_t *config;
    EQUAL(ucp_config_read(NULL, path, &config), UCS_OK);
    expect_printed(config, "UCX_RNDV_THRESH=intra:auto,inter:auto\n", 1);
    FILE *file = fopen(path, "r");
    char line[1024];
    int count = 0;
    for (; fgets(line, sizeof line, file); count++) {
        char *value = strchr(line, '=');
        *value++ = 0;
        if (ucp_config_modify(config, line + strlen("UCX_"), value) != UCS_OK) {
            printf("%s was refused\n", line);
            exit(1);
        }
    }
    CHECK(count > 500);
    fclose(file);
    ucp_config_release(config);
}

static void only_names_that_ucx_has_are_taken_and_shown(void)
{
    setenv("UCX_SEG_SIZE", "3M", 1);
    setenv("APP_UCX_MAX_RMA_RAILS", "3", 1);
    setenv("UCX_HOME", "/opt/ucx", 1);
    ucp_config_t *config;
    EQUAL(ucp_config_read("APP", NULL, &config), UCS_OK);
    static const char *const known[] = {"RNDV_SCHEME", "RC_TIMEOUT", "CM_REUSEADDR", "CUDA_COPY_MAX_REG_RATIO"};
    static const char *const unknown[] = {"NET_DEVICE", "TCP_PORT_RANG", "NODELAY", "TCP_GID_INDEX", "TCP_", ""};
    for (size_t i = 0; i < COUNT(known); i++)
        EQUAL(ucp_config_modify(config, known[i], "x"), UCS_OK);
    for (size_t i = 0; i < COUNT(unknown); i++)
        EQUAL(ucp_config_modify(config, unknown[i], "x"), UCS_ERR_INVALID_PARAM);
    expect_printed(config, "\nUCX_RNDV_SCHEME=x\n", 1);
    expect_printed(config, "\nUCX_SEG_SIZE=3M\n", 1);
    expect_printed(config, "\nUCX_MAX_RMA_RAILS=3\n", 1);
    expect_printed(config, "UCX_HOME", 0);
    expect_printed(config, "NET_DEVICE=", 0);
    ucp_config_release(config);
}

/* The script has set UCX_LOG_FILE. */
static void the_log_level_changes_at_once(void)
{
    ucp_config_t *config;
    EQUAL(ucp_config_read(NULL, NULL, &config), UCS_OK);
    FILE *log = fopen(getenv("UCX_LOG_FILE"), "r");
    fseek(log, 0, SEEK_END);
    char line[1024];
    EQUAL(ucp_config_modify(config, "NUM_EPS", "1"), UCS_OK);
    EQUAL(ucp_config_modify(config, "LOG_LEVEL", "info"), UCS_OK);
    EQUAL(ucp_config_modify(config, "NUM_PPN", "1"), UCS_OK);
    CHECK(fgets(line, sizeof line, log) && strstr(line, "\"NUM_PPN\" has no effect"));
    fclose(log);
    ucp_config_release(config);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    every_printed_default_is_taken(argv[1]);
    FILE *log = fopen(getenv("UCX_LOG_FILE"), "r");
    EQUAL(fgetc(log), EOF); /* None of them got a warning. */
    fclose(log);
    only_names_that_ucx_has_are_taken_and_shown();
    the_log_level_changes_at_once();
    return 0;
}
