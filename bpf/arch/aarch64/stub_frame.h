/* SPDX-License-Identifier: MIT OR Apache-2.0 */
#pragma once

/* The words that the stub keeps for a call's registers. */
#define STUB_REGISTER_WORDS 32

/* DWARF's numbers. */
#define STUB_RESULT 0
#define STUB_BP 29
#define STUB_LINK_REGISTER 30
#define STUB_SP 31

/* The words that a call pushes. */
#define STUB_CALL_PUSHES 0
