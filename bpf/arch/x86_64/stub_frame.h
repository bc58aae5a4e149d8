/* SPDX-License-Identifier: MIT OR Apache-2.0 */
#pragma once

/* The words that the stub keeps for a call's registers, with one more to keep the stack aligned. */
#define STUB_REGISTER_WORDS 17

/* DWARF's numbers. */
#define STUB_RESULT 0
#define STUB_BP 6
#define STUB_SP 7

/* The words that a call pushes. */
#define STUB_CALL_PUSHES 1
