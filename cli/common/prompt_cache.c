#include "cli/common/prompt_cache.h"
#include "cli/common/files.h"

#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static enum outcome check_writable(const char *path, const struct settings *settings)
{
    const char *use = other_use_of(path, FILE_PROMPT_CACHE, settings);
    if (use)
        return complain(FAILED, "the prompt cache would overwrite %s %s", use, path);
    char *copy = strdup(path);
    if (!copy)
        return out_of_memory();
    /* A state is written beside its place, and then renamed. */
    enum outcome outcome = SUCCEEDED;
    if (access(dirname(copy), W_OK | X_OK))
        outcome = complain(FAILED, "cannot write the prompt cache %s: %s", path, strerror(errno));
    free(copy);
    return outcome;
}

static enum outcome check_state(struct prompt_cache *cache, const voltaic_context_options *context,
                                const voltaic_model *model)
{
    voltaic_state_info state = {.size = sizeof state};
    voltaic_error error;
    if (voltaic_state_describe(model, cache->path, &state, &error))
        return complain(FAILED, "%s", error.message);
    if (strcmp(state.key_type, context->key_type) != 0 || strcmp(state.value_type, context->value_type) != 0)
        return complain(FAILED, "%s was saved with -ctk %s -ctv %s; give those, or name another file",
                        cache->path, state.key_type, state.value_type);
    if (context->n_context && state.n_tokens > context->n_context)
        return complain(FAILED, "%s holds %" PRId64 " tokens, more than a context of %d; raise -c",
                        cache->path, state.n_tokens, context->n_context);
    cache->has_state = true;
    cache->n_tokens = state.n_tokens;
    return SUCCEEDED;
}

enum outcome prompt_cache_check(struct prompt_cache *cache, const struct settings *settings,
                                const voltaic_model *model, bool is_writable)
{
    const char *path = settings->prompt_cache_path;
    *cache = (struct prompt_cache){.path = path, .is_writable = path && is_writable};
    if (!path)
        return SUCCEEDED;
    if (!*path)
        return complain(MISUSED, "--prompt-cache needs the name of a file");
    if (is_writable) {
        enum outcome outcome = check_writable(path, settings);
        struct stat file;
        bool is_new = stat(path, &file) ? errno == ENOENT : S_ISREG(file.st_mode) && !file.st_size;
        if (outcome || is_new)
            return outcome;
    }
    return check_state(cache, &settings->context, model);
}

enum outcome prompt_cache_load(const struct prompt_cache *cache, voltaic_context *context, bool stays)
{
    voltaic_request kept;
    voltaic_error error;
    if (!cache->has_state)
        return SUCCEEDED;
    if (voltaic_state_load(context, cache->path, stays ? &kept : NULL, &error))
        return complain(FAILED, "%s", error.message);
    say("prompt cache: loaded %" PRId64 " tokens from %s", cache->n_tokens, cache->path);
    return SUCCEEDED;
}

enum outcome prompt_cache_update(struct prompt_cache *cache, voltaic_context *context,
                                 const voltaic_event *kept)
{
    /* The last token is computed whatever the file holds. */
    bool is_covered =
        cache->has_state && (kept->n_cached >= kept->position || kept->n_cached >= kept->n_prompt - 1);
    voltaic_error error;
    enum outcome outcome = SUCCEEDED;
    if (!is_covered && voltaic_state_save(context, kept->request, cache->path, &error))
        outcome = complain(FAILED, "%s", error.message);
    cache->was_saved = !is_covered && !outcome;
    voltaic_state_release(context, kept->request, NULL);
    return outcome;
}
