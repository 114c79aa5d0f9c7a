// All of meshcomm's public API.
#pragma once

#include "meshcomm/collectives/op.h"
#include "meshcomm/collectives/process_group.h"
#include "meshcomm/collectives/world.h"
#include "meshcomm/core/call_options.h"
#include "meshcomm/core/device.h"
#include "meshcomm/core/dtype.h"
#include "meshcomm/core/rank.h"
#include "meshcomm/core/shape.h"
#include "meshcomm/core/status_macros.h"
#include "meshcomm/core/tensor.h"
#include "meshcomm/core/work.h"
