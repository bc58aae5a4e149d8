/* SPDX-License-Identifier: MIT OR Apache-2.0 */
#pragma once

/* The words that the stub keeps for a call's registers. */
#define STUB_REGISTER_WORDS 16
