/* One rendering: its memory, its limits and its way out. */
#include "engine/text/template/syntax.h"
#include "engine/text/tokenizer/utf8.h"

#include <jansson.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#ifdef __SANITIZE_ADDRESS__
enum { BLOCK_BYTES = 0 }; /* a block for each allocation, so that the sanitizer sees its ends */
#else
enum { BLOCK_BYTES = 1 << 14 };
#endif

struct block {
    struct block *next;
    size_t used, capacity;
    char bytes[];
};

void render_fail(struct render *r, enum status status, const char *format, ...)
{
    char *message = r->err->message;
    size_t room = sizeof r->err->message;
    int n_prefix = r->line ? snprintf(message, room, "chat template, line %d: ", r->line) : 0;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + n_prefix, room - (size_t)n_prefix, format, arguments);
    va_end(arguments);
    message[utf8_valid_length(message, strlen(message))] = 0; /* a quotation may end inside a character */
    r->err->status = status;
    longjmp(r->way_out, 1);
}

void *render_allocate(struct render *r, size_t n_bytes)
{
    n_bytes = (n_bytes + 7) / 8 * 8;
    struct block *block = r->blocks;
    if (!block || block->capacity - block->used < n_bytes) {
        size_t capacity = n_bytes > BLOCK_BYTES ? n_bytes : BLOCK_BYTES;
        if (capacity > r->memory_left)
            render_fail(r, ERR_LIMIT, "rendering needs more memory than its limit");
        r->memory_left -= capacity;
        block = calloc(1, sizeof *block + capacity);
        if (!block)
            render_fail(r, ERR_MEMORY, "out of memory for the chat template");
        block->next = r->blocks;
        block->capacity = capacity;
        r->blocks = block;
    }
    block->used += n_bytes;
    return block->bytes + block->used - n_bytes;
}

void render_spend(struct render *r, size_t n_steps)
{
    if (n_steps > r->steps_left)
        render_fail(r, ERR_LIMIT, "rendering takes more steps than its limit");
    r->steps_left -= n_steps;
}

void render_descend(struct render *r)
{
    render_spend(r, 1);
    if (++r->depth > MAX_DEPTH)
        render_fail(r, ERR_LIMIT, "nesting is deeper than the limit of %d", MAX_DEPTH);
}

static void produce(struct render *r, struct template_output *output, const struct template_input *input)
{
    struct dict variables = {0};
    variables_read(r, &variables, input);
    bool is_for_tools =
        input->tool_source.length && value_is_true(*dict_find(r, &variables, STRING(string_own(r, "tools"))));
    struct gguf_string source = is_for_tools ? input->tool_source : input->source;
    struct string text = template_evaluate(r, template_parse(r, source), &variables);

    size_t n_bytes = text.length;
    char *bytes = malloc(2 * n_bytes + 1);
    if (!bytes)
        render_fail(r, ERR_MEMORY, "out of memory for a prompt of %zu bytes", n_bytes);
    memcpy(bytes, string_bytes(text), n_bytes);
    bytes[n_bytes] = 0;
    *output =
        (struct template_output){bytes, memcpy(bytes + n_bytes + 1, string_marks(text), n_bytes), n_bytes};
}

/* Apart from its caller, since a jump may lose changes to the locals of the function that it lands in. */
static __attribute__((noinline)) enum status attempt(struct render *r, struct template_output *output,
                                                     const struct template_input *input)
{
    if (setjmp(r->way_out))
        return r->err->status;
    produce(r, output, input);
    return STATUS_OK;
}

enum status template_render(struct template_output *output, const struct template_input *input,
                            struct error *err)
{
    *output = (struct template_output){0};
    size_t n_bytes = input->variables.length, memory = BASE_MEMORY + MEMORY_PER_BYTE * n_bytes;
    struct render r = {.err = err,
                       .steps_left = BASE_STEPS + STEPS_PER_BYTE * n_bytes,
                       .memory_left = memory < MAX_MEMORY ? memory : MAX_MEMORY};
    enum status status = attempt(&r, output, input);
    json_decref(r.json);
    while (r.blocks) {
        struct block *next = r.blocks->next;
        free(r.blocks);
        r.blocks = next;
    }
    return status;
}
