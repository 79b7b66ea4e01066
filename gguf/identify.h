/* Tells a GGUF file that we can read from the things that users mistake for one. */
#pragma once

#include "gguf/gguf.h"

/* Checks the magic and the version, as far as the bytes go. The error says what to get instead. */
enum status gguf_identify(const uint8_t *bytes, size_t n_bytes, struct error *err);
