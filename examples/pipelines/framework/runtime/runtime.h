int lanes(void);
