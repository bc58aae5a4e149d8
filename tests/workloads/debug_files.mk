# The frames program, with part of its debug information in each of the places where dwz can leave it.
PROGRAMS += dwz/relative/bin/app dwz/absolute/app dwz/five/app dwz/fedora/app dwz/linked/app

# Moves what the file $(1) and a twin of it have in common to $(2), with the options $(3).
share_with_twin = mkdir -p $(dir $(2)) && cp $(1) $(1).twin && dwz -m $(2) $(3) $(1) $(1).twin && rm $(1).twin

$(OUT)/dwz/relative/bin/app: $(OUT)/frames-glibc debug_files.mk
	install -D $< $@
	$(call share_with_twin,$@,$(OUT)/dwz/relative/lib/shared,--relative)
$(OUT)/dwz/absolute/app: $(OUT)/frames-glibc debug_files.mk
	install -D $< $@
	$(call share_with_twin,$@,$(@D)/lib/shared)
$(OUT)/dwz/five/app: $(OUT)/frames-glibc debug_files.mk
	install -D $< $@
	$(call share_with_twin,$@,$(@D)/shared,--relative --dwarf-5)
# The build ID leads to a symbolic link, and the relative link starts from where that ends.
$(OUT)/dwz/fedora/app: $(OUT)/frames-by-id debug_files.mk
	install -D $< $@
	mkdir -p $(@D)/debug/.build-id/ab $(@D)/debug/opt/app/bin
	$(OBJCOPY) --decompress-debug-sections $(OUT)/debug/.build-id/ab/cdef0123456789.debug $(@D)/debug/opt/app/bin/app.debug
	ln -sf ../../opt/app/bin/app.debug $(@D)/debug/.build-id/ab/cdef0123456789.debug
	$(call share_with_twin,$(@D)/debug/opt/app/bin/app.debug,$(@D)/debug/opt/app/shared,--relative)
$(OUT)/dwz/linked/app: $(OUT)/frames-glibc debug_files.mk
	mkdir -p $(@D)/.debug
	$(OBJCOPY) --only-keep-debug $< $(@D)/.debug/app.debug
	$(call share_with_twin,$(@D)/.debug/app.debug,$(@D)/.debug/shared,--relative)
	$(OBJCOPY) --strip-all --add-gnu-debuglink=$(@D)/.debug/app.debug $< $@
