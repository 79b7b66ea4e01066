/* The defaults of sampling: the publisher's where the file has them, and otherwise llama.cpp's. */
#include "engine/runtime/model.h"

#define SETTING(field, key, is_integer, fallback, min, max)                                                  \
    {                                                                                                        \
        "general.sampling." key, #field, offsetof(voltaic_request_options, field), is_integer, fallback,     \
            min, max                                                                                         \
    }

static const struct setting {
    const char *key, *field;
    size_t offset;
    bool is_integer; /* an int32_t, or else a float */
    double fallback, min, max;
} settings[] = {
    SETTING(temperature, "temp", false, 0.8, -1000, 1000),
    SETTING(top_k, "top_k", true, 40, -1, INT32_MAX),
    SETTING(top_p, "top_p", false, 0.95, 0, 1),
    SETTING(min_p, "min_p", false, 0.05, 0, 1),
    SETTING(repeat_penalty, "penalty_repeat", false, 1, 0.001, 1000),
    SETTING(repeat_last_n, "penalty_last_n", true, 64, -1, INT32_MAX),
};

static enum status read_setting(double *value, const struct setting *setting, const struct gguf *file,
                                struct error *err)
{
    if (gguf_get_real(file, setting->key, value, err)) {
        struct error cause = *err;
        return fail(err, ERR_FORMAT, "%s; set %s yourself", cause.message, setting->field);
    }
    if (*value >= setting->min && *value <= setting->max &&
        (!setting->is_integer || *value == (int32_t)*value))
        return STATUS_OK;
    return fail(err, ERR_FORMAT, "%s is %g, expected a %snumber from %.10g to %.10g; set %s yourself",
                setting->key, *value, setting->is_integer ? "whole " : "", setting->min, setting->max,
                setting->field);
}

enum status resolve_sampling(voltaic_request_options *options, const voltaic_model *model, struct error *err)
{
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        const struct setting *setting = &settings[i];
        void *field = (char *)options + setting->offset;
        if ((setting->is_integer ? (double)*(int32_t *)field : *(float *)field) != VOLTAIC_AS_MODEL)
            continue;
        double value = setting->fallback;
        if (model && read_setting(&value, setting, &model->file, err))
            return blame_file(model->path, err);
        if (setting->is_integer)
            *(int32_t *)field = (int32_t)value;
        else
            *(float *)field = (float)value;
    }
    return STATUS_OK;
}
