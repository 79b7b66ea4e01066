#include "cli/chat/reasoning.h"

#include <string.h>

static const char think[] = "<think>", end_of_think[] = "</think>";

bool opens_reasoning(const char *prompt, size_t length)
{
    while (length && prompt[length - 1] == '\n')
        length--;
    return length >= strlen(think) && !memcmp(prompt + length - strlen(think), think, strlen(think));
}

json_t *message_of_reply(const char *text, size_t length, bool is_reasoning)
{
    const char *end = text + length, *reasoning = text + strspn(text, "\n");
    if (!strncmp(reasoning, think, strlen(think)))
        reasoning += strlen(think);
    else if (!is_reasoning)
        return json_pack("{s:s, s:s%}", "role", "assistant", "content", text, length);
    reasoning += strspn(reasoning, "\n");

    const char *tag = memmem(reasoning, (size_t)(end - reasoning), end_of_think, strlen(end_of_think));
    const char *content = tag ? tag + strlen(end_of_think) : end;
    content += strspn(content, "\n");
    size_t n_reasoning = (size_t)((tag ? tag : end) - reasoning);
    while (n_reasoning && reasoning[n_reasoning - 1] == '\n')
        n_reasoning--;
    return json_pack("{s:s, s:s%, s:s%}", "role", "assistant", "content", content, (size_t)(end - content),
                     "reasoning_content", reasoning, n_reasoning);
}
