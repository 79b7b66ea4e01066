/* A model's file may be overwritten or cut short at any time. */
#include "tests/support/edit.h"
#include "tests/support/session.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

enum change { ZEROED, CUT, REPLACED, UNREADABLE };

struct copy {
    const char *folder, *path, *state;
    voltaic_model *model;
};

static struct copy open_copy(const struct fixture *fixture)
{
    struct copy copy = {.folder = make_folder()};
    copy.path = text_of("%s/model.gguf", copy.folder);
    copy.state = text_of("%s/state", copy.folder);
    struct edit *edit = edit_fixture(fixture->name);
    set_string(edit, "tokenizer.chat_template", "{{ messages[0].content }}!");
    set_real(edit, "general.sampling.temp", 0.5F);
    save_edited(copy.path, edit);
    /* A file's clock ticks in milliseconds, and a real model is older than that. */
    assert_int_equal(utimensat(AT_FDCWD, copy.path, (struct timespec[]){{.tv_sec = 1}, {.tv_sec = 1}}, 0), 0);
    OK(voltaic_model_open(&copy.model, copy.path, &error));
    return copy;
}

/* As a disk that fails: the descriptor of the copy comes to be its folder's. */
static void spoil_descriptor(const struct copy *copy)
{
    struct stat file, found;
    assert_int_equal(stat(copy->path, &file), 0);
    int descriptor = 0, folder = open(copy->folder, O_RDONLY);
    while (fstat(descriptor, &found) != 0 || found.st_ino != file.st_ino || found.st_dev != file.st_dev)
        assert_true(++descriptor < 1024);
    assert_int_equal(dup2(folder, descriptor), descriptor);
    close(folder);
}

static void change_file(const struct copy *copy, enum change change)
{
    struct stat facts;
    assert_int_equal(stat(copy->path, &facts), 0);
    if (change == UNREADABLE) {
        spoil_descriptor(copy);
        return;
    }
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
    for (enum change change = 0; change <= REPLACED; change++) {
        struct copy copy = open_copy(QWEN35);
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
        struct copy copy = open_copy(QWEN35);
        change_file(&copy, change);
        voltaic_load_options load = load_options(device, (struct setup){0});
        REFUSED(voltaic_model_load(copy.model, &load, NULL, &error), VOLTAIC_ERROR_IO,
                "model.gguf: the model file has changed");
        voltaic_model_close(copy.model);
        remove_copy(&copy);
    }
}

/* The table of n-grams is read for every step, here in the middle of a reply. */
CASE(ON_BOTH, a_file_that_changes_under_its_table_fails_the_context)
{
    const voltaic_token *prompt = fixture_tokens(9);
    const struct outcome *want = NULL;
    static const enum change changes[] = {REPLACED, ZEROED, CUT, UNREADABLE};
    for (size_t i = 0; i < 2 * COUNT(changes); i++) {
        enum change change = changes[i / 2];
        struct copy copy = open_copy(QWEN4EXP);
        struct session session = start(copy.model, device, (struct setup){.n_stages = i % 2 ? 3 : 1});
        want = want ? want : run_one(&session, prompt, 9, sampled(12, 1));
        struct outcome *got = temporary(sizeof *got);
        submit(&session, got, prompt, 9, sampled(12, 1));
        while (got->n_generated < 3)
            advance(&session, got, 1);
        change_file(&copy, change);
        if (change == REPLACED) {
            run_all(&session, got, 1);
            expect_same_outcome(got, want);
        } else {
            REFUSED(voltaic_poll(session.context, &(voltaic_event){.size = sizeof(voltaic_event)}, &error),
                    VOLTAIC_ERROR_IO,
                    change == UNREADABLE ? "model.gguf: cannot read"
                                         : "model.gguf: the model file has changed");
        }
        stop(&session);
        remove_copy(&copy);
    }
}
