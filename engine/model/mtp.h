/* Finds a model's MTP block, in its own file or in another, and checks that it can draft for the model. */
#pragma once

#include "engine/model/weights.h"

/* Whether a file has tensors for the block that follows the configuration's last layer. */
bool holds_mtp(const struct gguf *file, const struct config *config);

/* Fails, with the reason, unless `other` is a file with a block that was made for the model. */
enum status check_mtp_file(const struct gguf *other, const struct gguf *file, const struct config *config,
                           struct error *err);

/* Succeeds if binding the file's block cannot fail. */
enum status check_mtp_weights(const struct gguf *file, const struct config *config, struct error *err);
