PROGRAMS += hoards churn

$(OUT)/hoards $(OUT)/churn: $(OUT)/%: %.c work.h hoards.mk
	$(CC) $(FLAGS) -o $@ $<
