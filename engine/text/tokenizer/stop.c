/* The tokens that end generation. They are those at which llama.cpp stops, since files are made for it. */
#include "engine/text/tokenizer/internal.h"

/* The ids in the metadata often miss the token that a chat model really ends its turn with. */
static const char end_spellings[] =
    "<|endoftext|> <|end_of_text|> <eos> [EOS] <｜end▁of▁sentence｜> <|im_end|> <|ifm|im_end|> <|eot_id|> "
    "<|eom_id|> <|eot|> <EOT> _<EOT> [EOT] <end_of_turn> <end_of_utterance> <turn|> [e~[ <|end|> <|return|> "
    "<|flush|> <|call|> <|calls|> <|tool_response>";

/* Each has one token: the key's, or failing that the first of the spellings that the vocabulary has. */
static const struct {
    const char *key, *spellings;
} roles[] = {
    {TOKENIZER_KEY("eot_token_id"), ""},
    {TOKENIZER_KEY("eom_token_id"), ""},
    {TOKENIZER_KEY("fim_pad_token_id"), "<|fim_pad|> <fim-pad> <fim_pad> <PAD> [PAD]"},
    {TOKENIZER_KEY("fim_rep_token_id"), "<|repo_name|> <|fim_repo|> <fim-repo> <reponame> <REPO>"},
    {TOKENIZER_KEY("fim_sep_token_id"), "<|file_sep|> <|plamo:file_separator|>"},
};

enum { N_ROLES = sizeof roles / sizeof *roles };
_Static_assert(sizeof end_spellings / 2 + N_ROLES + 4 <= MAX_STOP_TOKENS,
               "room for these, each a byte and a space at least, and for EOS, </s> and GLM's two");

static bool has(const struct tokenizer *t, const char *spelling)
{
    return vocabulary_find(t, whole_string(spelling)) != NO_TOKEN;
}

/* Two spellings end a turn in some vocabularies only, whatever the keys say. */
static bool is_exempt(const struct tokenizer *t, struct gguf_string spelling)
{
    /* In gpt-oss and Solar Open it closes the reasoning, and the answer follows. */
    if (gguf_string_is(spelling, "<|end|>"))
        return (has(t, "<|call|>") || has(t, "<|calls|>")) && (has(t, "<|return|>") || has(t, "<|flush|>"));
    /* In Gemma 4, PLaMo and Beam it is a tag of HTML. */
    return gguf_string_is(spelling, "</s>") &&
           (has(t, "<|tool_response>") || has(t, "<|plamo:eos|>") || has(t, "<rfl:parameter name=\""));
}

static void add_stop_token(struct tokenizer *t, int32_t id)
{
    for (int32_t i = 0; i < t->facts.n_stop_tokens; i++)
        if (t->stop_tokens[i] == id)
            return;
    if (id != NO_TOKEN && !is_exempt(t, t->tokens[id].spelling))
        t->stop_tokens[t->facts.n_stop_tokens++] = id;
}

/* Some converters mistype these, which would let plain text end a turn. */
static int32_t make_control(struct tokenizer *t, int32_t id)
{
    if (id != NO_TOKEN)
        t->tokens[id].type = TOKEN_CONTROL;
    return id;
}

enum status stop_load(struct tokenizer *t, const struct gguf *file, struct error *err)
{
    t->facts.stop_tokens = t->stop_tokens;
    add_stop_token(t, t->facts.eos);
    for (int i = 0; i < N_ROLES; i++) {
        int32_t id = NO_TOKEN;
        if (vocabulary_read_id(&id, t, file, roles[i].key, err))
            return err->status;
        for (const char *rest = roles[i].spellings; *rest;) {
            int32_t spelled = vocabulary_find(t, next_name(&rest));
            if (id == NO_TOKEN || id == spelled)
                id = make_control(t, spelled);
        }
        add_stop_token(t, id);
    }
    for (const char *rest = end_spellings; *rest;)
        add_stop_token(t, make_control(t, vocabulary_find(t, next_name(&rest))));
    /* GLM's turns have no end of their own, and early files do not name the tokens that begin the next. */
    for (const char *rest = has(t, "[gMASK]") ? "<|user|> <|observation|>" : ""; *rest;)
        add_stop_token(t, make_control(t, vocabulary_find(t, next_name(&rest))));
    t->facts.message_end = vocabulary_find(t, whole_string("<|end|>"));
    /* "</s>" keeps its type: in Qwen's vocabulary, a prompt that spells it means ordinary text. */
    add_stop_token(t, vocabulary_find(t, whole_string("</s>")));
    return STATUS_OK;
}
