PROGRAMS += faulting logs crowd

$(OUT)/faulting $(OUT)/logs $(OUT)/crowd: $(OUT)/%: %.c work.h kernel.mk
	$(CC) $(FLAGS) -o $@ $<
