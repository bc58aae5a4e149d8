/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/* One segment, read-only and executable, which is mapped from the first byte of the file. */
PHDRS { code PT_LOAD FILEHDR PHDRS FLAGS(5); }
SECTIONS {
	.header 0x100 : { *(.header) } :code
	.text : { *(.text .text.*) } :code
	.glue : { *(.glue) } :code
	.rodata : { *(.rodata .rodata.*) } :code
	.eh_frame : { *(.eh_frame) } :code
	/DISCARD/ : { *(.comment .note .note.*) }
}
