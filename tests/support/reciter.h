/* Writes a tiny model that answers any prompt with a fixed reply. */
#pragma once

/* The templates of each format in small. They list the tools, and open the reasoning if `think` is set. */
#define TEMPLATE_OF(comment, opening)                                                                        \
    "{# " comment " #}{% for t in tools or [] %}{{ t.function.name }} {% endfor %}"                          \
    "{% for m in messages %}{{ m.content }}{% endfor %}:{% if think %}" opening "{% endif %}"
#define QWEN_TAGS TEMPLATE_OF("<tool_call><parameter=", "<think>\n")
#define QWEN_JSON TEMPLATE_OF("<tool_call>arguments", "<think>\n")
#define MISTRAL_IDS TEMPLATE_OF("[TOOL_CALLS][CALL_ID][ARGS]", "[THINK]")
#define MISTRAL TEMPLATE_OF("[TOOL_CALLS][ARGS]", "[THINK]")
#define MISTRAL_LIST TEMPLATE_OF("[TOOL_CALLS]", "[THINK]")
#define LLAMA_3 TEMPLATE_OF("<|start_header_id|>\"parameters\": ", "<think>\n")
#define GLM TEMPLATE_OF("<tool_call><arg_key>", "<think>")
#define DEEPSEEK TEMPLATE_OF("<｜tool▁calls▁begin｜>```json", "<think>")
#define DEEPSEEK_V3_1 TEMPLATE_OF("<｜tool▁calls▁begin｜>", "<think>")
#define GEMMA_4 TEMPLATE_OF("<|tool_call>call:", "<|channel>thought\n")
#define GPT_OSS TEMPLATE_OF("<|channel|>", "") "<|start|>assistant"
#define MUSE TEMPLATE_OF("<atem:invoke", "") "<|start|>assistant"

/* A byte's id is its value. Then come these, of which [A] and <|a|> are control tokens and the others
 * user-defined.
 */
enum {
    RECITER_END = 256,
    RECITER_THINK,
    RECITER_END_THINK,
    RECITER_BRACKET_END_THINK = 262,
    RECITER_LATER_ENDS = 278, /* gpt-oss's two, which end generation as well */
    RECITER_SPACE = 280,      /* a normal token */
    RECITER_PIECES
};
extern const char *const reciter_markers[RECITER_PIECES - RECITER_END];

/* Each piece is one token and leads to the next, so one that occurs twice needs a frequency penalty of 1 to
 * go on the second way. They end with NULL, and the reply with the end token. With NULL for `pieces`, all
 * tokens are equally likely. */
void write_reciter(const char *path, const char *template, const char *const *pieces);
#define PIECES_OF(...) ((const char *const[]){__VA_ARGS__, NULL})
