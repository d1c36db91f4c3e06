int waves(int threads);
