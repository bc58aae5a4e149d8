/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* This is a part of generated.h, which includes it. */
#pragma once

__noinline int step_v8(struct walk *walk)
{
	return false;
}
