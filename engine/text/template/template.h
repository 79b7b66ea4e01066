/* Renders a chat template as Jinja2 does under Hugging Face's settings. docs/templates.md has the subset. */
#pragma once

#include "gguf/gguf.h"

struct template_input {
    struct gguf_string source;
    struct gguf_string
        tool_source; /* unless it is empty, it takes the place of `source` where there are tools */
    struct gguf_string variables;            /* a JSON object */
    struct gguf_string bos_token, eos_token; /* undefined where `bytes` is NULL */
};

struct template_output {
    char *text;          /* followed by a NUL; the caller's to free */
    const bool *is_data; /* for each byte, whether it came from the variables; freed with the text */
    size_t n_bytes;
};

enum status template_render(struct template_output *output, const struct template_input *input,
                            struct error *err);
