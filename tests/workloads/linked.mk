PROGRAMS += linked

# It also runs on the old C library, so it is built as `known` is.
$(OUT)/linked: linked.c work.h linked.mk $(OLD_GLIBC)/ld-linux.so
	$(CC) $(FLAGS) -fno-inline -U_FORTIFY_SOURCE -fno-stack-protector -nodefaultlibs -Wl,-z,lazy,-rpath-link,$(OLD_GLIBC) -o $@ $< \
		$(OLD_GLIBC)/libc.so.6 -lgcc
