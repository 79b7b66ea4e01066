/* voltaic_doctor, on any rig whose devices have card operations. */
#pragma once

#include "engine/rig.h"

enum status examine_rig(const struct rig *rig, const voltaic_doctor_options *options, struct error *err);
