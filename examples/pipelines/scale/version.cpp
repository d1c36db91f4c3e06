extern "C" int scale_version() { return 1; }
