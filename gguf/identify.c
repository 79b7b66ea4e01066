/* Tells a GGUF file that we can read from the things that users mistake for one. */
#include "gguf/bits.h"
#include "gguf/file.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#define CONVERT "get a GGUF of the model, or convert it with llama.cpp's convert_hf_to_gguf.py"
#define OLD_GGML "a GGML file, the format that came before GGUF; get a GGUF of the model"
#define WEB_PAGE                                                                                             \
    "an HTML page, not a model; download the file itself (on Hugging Face the address has /resolve/ "        \
    "where the page's has /blob/, and a gated model needs a login)"

/* In order of trial. Case is ignored, for the sake of HTML. */
static const struct lookalike {
    size_t offset;
    const char *signature, *description;
} lookalikes[] = {
    {0, "<!doctype html", WEB_PAGE},
    {0, "<html", WEB_PAGE},
    {0, "<head", WEB_PAGE},
    {0, "version https://git-lfs",
     "a Git LFS pointer, not the model that it stands for; run `git lfs pull`, or download the file itself"},
    {0, "{\"", "JSON, perhaps a server's error message or a model's configuration; get the .gguf file"},
    {8, "{\"", "a safetensors file; " CONVERT},
    {0, "PK\3\4", "a zip archive, perhaps a PyTorch checkpoint; " CONVERT},
    {0, "\x1f\x8b", "compressed with gzip; decompress it first"},
    {1, "7zXZ", "compressed with xz; decompress it first"},
    {0, "lmgg", OLD_GGML},
    {0, "fmgg", OLD_GGML},
    {0, "tjgg", OLD_GGML},
};

static bool looks_like(const uint8_t *bytes, size_t n_bytes, const struct lookalike *lookalike)
{
    size_t at = lookalike->offset, length = strlen(lookalike->signature);
    /* Web pages often open with a byte order mark or blank lines. */
    if (lookalike->signature[0] == '<')
        while (at < n_bytes && at < 1024 && bytes[at] && strchr(" \t\r\n\xef\xbb\xbf", bytes[at]))
            at++;
    return at + length <= n_bytes && strncasecmp((const char *)bytes + at, lookalike->signature, length) == 0;
}

static enum status check_version(uint32_t version, struct error *err)
{
    if (version == 2 || version == 3) /* these have the same layout */
        return STATUS_OK;
    if (version == 1)
        return fail(err, ERR_UNSUPPORTED,
                    "this is GGUF version 1, which is obsolete; get a newer GGUF of the model");
    if (version && __builtin_bswap32(version) <= 3)
        return fail(err, ERR_UNSUPPORTED, "this is a big-endian GGUF; get the usual, little-endian file");
    return fail(err, ERR_UNSUPPORTED, "this is GGUF version %" PRIu32 "; get a file of version 2 or 3",
                version);
}

enum status gguf_identify(const uint8_t *bytes, size_t n_bytes, struct error *err)
{
    if (n_bytes == 0)
        return fail(err, ERR_FORMAT, "the file is empty; download the GGUF again");
    if (memcmp(bytes, "GGUF", n_bytes < 4 ? n_bytes : 4) == 0) {
        if (n_bytes < 8)
            return STATUS_OK; /* the parser reports it as incomplete */
        return check_version(load_u32(bytes + 4), err);
    }
    for (size_t i = 0; i < sizeof lookalikes / sizeof *lookalikes; i++)
        if (looks_like(bytes, n_bytes, &lookalikes[i]))
            return fail(err, ERR_FORMAT, "this is %s", lookalikes[i].description);
    return fail(err, ERR_FORMAT, "this is not a GGUF file, since it does not begin with \"GGUF\"; " CONVERT);
}
