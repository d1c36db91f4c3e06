#include <dlfcn.h>
#include <gtest/gtest.h>
#include <signal.h>

#include <memory>
#include <thread>

#include "parts.h"

TEST(Lazy, First) { EXPECT_EQ(lazy_value(), 7); }
TEST(Lazy, Second) { EXPECT_EQ(lazy_value(), 7); }

TEST(Runs, OnAThread) {
    std::thread([] {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_BLOCK, &all, nullptr);
        EXPECT_EQ(on_a_thread(), 11);
    }).join();
}
TEST(Runs, InAFork) { EXPECT_EXIT(die_with_status(), testing::ExitedWithCode(13), ""); }
TEST(Runs, InANewProcess) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    EXPECT_EXIT(die_with_status(), testing::ExitedWithCode(13), "");
}
TEST(Runs, AtTheEnd) { leave_a_check_for_the_end(); }
TEST(Runs, AColdPart) { EXPECT_EQ(rarely_taken(-1), 18); }

TEST(Uses, AVtable) { EXPECT_EQ(std::unique_ptr<Shape>(make_square())->corners(), 0); }
TEST(Uses, ATable) { EXPECT_EQ(from_table(2), 5); }
TEST(Uses, ASwitch) { EXPECT_EQ(from_switch(1), 90); }
TEST(Uses, AString) { EXPECT_STREQ(version(), "commit 0123abc"); }
TEST(Uses, ACatch) { EXPECT_EQ(catches(), 1); }
TEST(Uses, AVariable) { EXPECT_EQ(initial_value(), 29); }
TEST(Uses, AnInitialiser) { EXPECT_EQ(constructed_value(), 31); }
TEST(Uses, ALineNumber) { EXPECT_EQ(line_number(), 1); }
TEST(Uses, AHook) { EXPECT_EQ(calls_a_hook(), 2); }
TEST(Uses, ASection) { EXPECT_EQ(sum_of_plugins(), 4); }
TEST(Uses, TheEnvironment) { EXPECT_STREQ(getenv("MODE"), "usual"); }
TEST(Uses, TheExports) { EXPECT_EQ(dlsym(RTLD_DEFAULT, "optional_feature"), nullptr); }
