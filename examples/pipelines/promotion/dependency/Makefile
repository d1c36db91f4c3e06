libhelper.a: helper.o
	$(AR) rcs $@ $^
