/* voltaic_doctor, on any provider whose devices have card operations. */
#pragma once

#include "engine/plan/provider.h"

enum status examine_cards(const struct device_provider *provider, const voltaic_doctor_options *options,
                          struct error *err);
