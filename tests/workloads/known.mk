# One program for every release of glibc and of jemalloc, for tests/trace/explain/releases.rs.
GLIBCS := $(addprefix fetched/glibc-,bullseye trixie sid experimental)
PROGRAMS += known known-musl $(addsuffix /ld-linux.so,$(GLIBCS)) fetched/bullseye-jemalloc.so
OLD_GLIBC := $(OUT)/fetched/glibc-bullseye

$(OUT)/fetched/glibc-%/ld-linux.so:
	folder=$$(env -u MAKEFLAGS -u MFLAGS ../../scripts/fetch-allocators glibc-$*) && mkdir -p $(@D) && cp $$folder/* $(@D)

# This machine's headers may have inline functions that call what the old library lacks.
$(OUT)/known: known.c work.h known.mk $(OLD_GLIBC)/ld-linux.so
	$(CC) $(FLAGS) -fno-inline -U_FORTIFY_SOURCE -fno-stack-protector -nodefaultlibs -Wl,-z,lazy,-rpath-link,$(OLD_GLIBC) -o $@ $< \
		$(OLD_GLIBC)/libpthread.so.0 $(OLD_GLIBC)/libc.so.6 -lgcc
$(OUT)/known-musl: known.c work.h known.mk
	$(MUSL_CC) $(FLAGS) -static -s -u strerror -o $@ $<
