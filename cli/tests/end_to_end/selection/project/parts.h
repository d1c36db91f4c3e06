// Each function stands for one way in which an edit can reach a case.
struct Shape {
    virtual int corners() const;
    virtual ~Shape();
};

int lazy_value();
int on_a_thread();
void die_with_status();
Shape *make_square();
int from_table(int position);
int from_switch(int choice);
const char *version();
int catches();
int initial_value();
int constructed_value();
int parameter_count();
int line_number();
int calls_a_hook();
int rarely_taken(int value);
int sum_of_plugins();
void leave_a_check_for_the_end();
int untouched();
