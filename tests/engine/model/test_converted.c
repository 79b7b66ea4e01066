/* Files that others wrote, against PyTorch in FP32. */
#include "tests/support/session.h"

#include <glob.h>

#define MEAN_BOUND 0.005 /* in nats, on the CPU */

/* The tokens must be the reference's too. Closes the model. */
static double mean_error(voltaic_model *model, const char *device, const char *text_path, const char *stem)
{
    const char *text = read_file(text_path);
    voltaic_token *tokens;
    size_t n_tokens;
    OK(voltaic_tokenize(model, text, strlen(text), VOLTAIC_ADD_SPECIAL, &tokens, &n_tokens, &error));
    const double *lines = read_numbers(text_of("%s.logprobs.txt", stem), 2 * (n_tokens - 1));
    float *want = temporary(n_tokens * sizeof *want);
    for (size_t i = 0; i < n_tokens - 1; i++) {
        assert_int_equal(tokens[i + 1], (voltaic_token)lines[2 * i]);
        want[i] = (float)lines[2 * i + 1];
    }
    struct session session = start(model, device, (struct setup){.n_context = (int32_t)n_tokens});
    double distance = mean_difference(score(&session, tokens, n_tokens), want, n_tokens - 1);
    stop(&session);
    voltaic_free(tokens);
    print_message("%s is off by %.5f on average\n", basename(stem), distance);
    return distance;
}

static voltaic_model *open_path(const char *path)
{
    voltaic_model *model;
    OK(voltaic_model_open(&model, path, &error));
    return model;
}

CASE(ON_CPU | HEAVY, each_file_from_llama_cpps_converter_matches_or_is_refused)
{
    glob_t found;
    assert_int_equal(glob(outside_path("converted/*", ".gguf"), 0, NULL, &found), 0);
    for (char **path = found.gl_pathv; *path; path++) {
        voltaic_model *model = open_path(*path);
        const char *stem = text_of("%.*s", (int)(strlen(*path) - strlen(".gguf")), *path);
        if (strstr(basename(stem), "hadamard")) {
            REFUSED(voltaic_model_load(model, NULL, NULL, &error), VOLTAIC_ERROR_UNSUPPORTED,
                    "prism.hadamard");
            voltaic_model_close(model);
        } else {
            expect_within(stem, mean_error(model, device, outside_path("converted/text", ".txt"), stem),
                          MEAN_BOUND);
        }
    }
    globfree(&found);
}

CASE(ON_BOTH | LENGTHY, a_trained_hybrid_matches_with_and_without_its_mtp_block)
{
    const double llama_cpps_error = 0.044; /* of its 8-bit kernels */
    static const char *const names[] = {"drafting/pycoder", "drafting/pycoder-no-mtp"};
    for (size_t i = 0; i < COUNT(names); i++)
        expect_within(names[i],
                      mean_error(open_path(outside_path(names[i], ".gguf")), device,
                                 outside_path("drafting/text", ".txt"), outside_path(names[0], "")),
                      is_card(device) ? 1.5 * llama_cpps_error : MEAN_BOUND);
}

CASE(ON_CPU | LENGTHY, a_published_file_matches)
{
    const char *path = getenv("VOLTAIC_PUBLISHED_MODEL");
    if (!path)
        skip();
    expect_within(
        path,
        mean_error(open_path(path), device, fixture_path("published", ".txt"), fixture_path("published", "")),
        MEAN_BOUND);
}
