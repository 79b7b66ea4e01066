/* OpenAI's API as the flags set it up, for batch and serve. */
#pragma once

#include "cli/api/api.h"
#include "cli/common/chat_template.h"

struct service {
    struct api_service api; /* its `user` is this struct, which must stay where it is */
    const struct settings *settings;
    struct chat_template template;
};

/* Needs no loaded model. Close it even after a failure. */
enum outcome service_open(struct service *service, const struct settings *settings,
                          const voltaic_model *model, const voltaic_model_info *facts);
void service_close(struct service *service);
