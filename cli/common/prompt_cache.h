/* --prompt-cache. Without that flag, these do nothing. */
#pragma once

#include "cli/common/settings.h"

struct prompt_cache {
    const char *path;
    bool has_state, is_writable, was_saved;
    int64_t n_tokens;
};

/* Finds, before a long load, whatever would keep the file from being loaded or, if `is_writable`, saved. */
enum outcome prompt_cache_check(struct prompt_cache *cache, const struct settings *settings,
                                const voltaic_model *model, bool is_writable);

/* With `stays`, the state is never evicted. */
enum outcome prompt_cache_load(const struct prompt_cache *cache, voltaic_context *context, bool stays);

/* Answers a VOLTAIC_EVENT_KEPT: saves the state unless the file covers the prompt, and releases it. */
enum outcome prompt_cache_update(struct prompt_cache *cache, voltaic_context *context,
                                 const voltaic_event *kept);
