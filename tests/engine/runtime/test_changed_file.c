/* A model's file may be overwritten or cut short at any time. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum change { ZEROED, CUT, REPLACED, N_CHANGES };

struct copy {
    const char *folder, *path, *state;
    voltaic_model *model;
};

static struct copy open_copy(void)
{
    struct copy copy = {.folder = make_folder()};
    copy.path = text_of("%s/model.gguf", copy.folder);
    copy.state = text_of("%s/state", copy.folder);
    struct edit *edit = edit_fixture("qwen35");
    set_string(edit, "tokenizer.chat_template", "{{ messages[0].content }}!");
    set_real(edit, "general.sampling.temp", 0.5F);
    save_edited(copy.path, edit);
    /* A file's clock ticks in milliseconds, and a real model is older than that. */
    assert_int_equal(utimensat(AT_FDCWD, copy.path, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = 1}}, 0), 0);
    OK(voltaic_model_open(&copy.model, copy.path, &error));
    return copy;
}

static void change_file(const struct copy *copy, enum change change)
{
    struct stat facts;
    assert_int_equal(stat(copy->path, &facts), 0);
    if (change == REPLACED) {
        assert_int_equal(unlink(copy->path), 0);
        save_edited(copy->path, edit_fixture("llama"));
        return;
    }
    assert_int_equal(truncate(copy->path, 0), 0);
    assert_int_equal(truncate(copy->path, change == ZEROED ? facts.st_size : 0), 0);
}

static void remove_copy(const struct copy *copy)
{
    unlink(copy->state);
    unlink(copy->path);
    assert_int_equal(rmdir(copy->folder), 0);
}

static const struct outcome *chat(const struct session *session)
{
    const char *variables = "{\"messages\": [{\"role\": \"user\", \"content\": \"Hello there\"}]}";
    voltaic_token *prompt;
    size_t n_prompt;
    OK(voltaic_chat_render(session->model, variables, strlen(variables), NULL, NULL, NULL, &prompt, &n_prompt,
                           &error));
    const struct outcome *outcome = run_one(session, prompt, n_prompt, sampled(12, 1));
    voltaic_free(prompt);
    return outcome;
}

CASE(ON_CPU, a_loaded_model_no_longer_depends_on_its_file)
{
    for (enum change change = 0; change < N_CHANGES; change++) {
        struct copy copy = open_copy();
        struct session session = start(copy.model, device, (struct setup){0});
        const struct outcome *before = chat(&session);
        change_file(&copy, change);
        restart(&session, (struct setup){0});
        const struct outcome *after = chat(&session);
        expect_same_outcome(after, before);
        assert_string_equal(after->text, before->text);

        /* The first state needs all the weights for its fingerprint. A replaced file's are still there. */
        voltaic_request kept = run_one(&session, fixture_tokens(9), 9, keeping())->request;
        if (change == REPLACED)
            OK(voltaic_state_save(session.context, kept, copy.state, &error));
        else
            REFUSED(voltaic_state_save(session.context, kept, copy.state, &error), VOLTAIC_ERROR_IO,
                    "model.gguf: the model file has changed");
        assert_int_equal(access(copy.state, F_OK) == 0, change == REPLACED);
        stop(&session);
        remove_copy(&copy);
    }
}

CASE(ON_HOST, a_load_notices_that_the_file_has_changed)
{
    for (enum change change = 0; change < REPLACED; change++) {
        struct copy copy = open_copy();
        change_file(&copy, change);
        voltaic_load_options load = load_options(device, (struct setup){0});
        REFUSED(voltaic_model_load(copy.model, &load, NULL, &error), VOLTAIC_ERROR_IO,
                "model.gguf: the model file has changed");
        voltaic_model_close(copy.model);
        remove_copy(&copy);
    }
}
