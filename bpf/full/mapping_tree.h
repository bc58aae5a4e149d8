/* SPDX-License-Identifier: MIT OR Apache-2.0 */
#pragma once

#include "maple_tree.h"

#define search_mappings search_maple_tree
