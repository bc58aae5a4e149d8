/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* All the walks, for the account of the machine. */
#pragma once

#include "bpf_maps.h"
#include "dentries.h"
#include "pages.h"
#include "pipes.h"
#include "sockets.h"
#include "watches.h"
