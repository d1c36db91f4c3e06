//! Tells whether two lines differ only in when they were written.
//!
//! A date that is not the clock's, such as that of a commit, or the year 2000 of a fixed clock, is a real difference. So
//! the plain side must show the time of its own build, and forge's side a time at which a cached result may have been made.

use std::sync::LazyLock;

use chrono::{DateTime, Days, NaiveDate, Utc};
use regex::bytes::{Captures, Regex};

const OLDEST_RESULT: Days = Days::new(366);
/// In seconds. Time zones differ from each other by multiples of this.
const ZONE_STEP: i64 = 15 * 60;
const MONTHS: [&str; 12] = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"];

/// The ways to write a date or a time. The first that matches at a place counts.
static FORMS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let time = r"\d\d:\d\d(:\d\d([.,]\d+)?)?( ?[AP]M)?(Z| ?[+-]\d\d:?\d\d| [A-Z]{3,4}\b| [+-]\d\d\b)?";
    let weekday = "((Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +)?";
    let month = format!("(?<name>{})[a-z]*", MONTHS.join("|"));
    let year = r"(?<year>20\d\d)";
    vec![
        format!(
            r"{year}[-/._]?(?<month>[01]\d)[-/._]?(?<day>[0-3]\d)([T ._-]?({time}|\d\d[-._]?\d\d([-._]?\d\d)?Z?))?"
        ),
        format!(r"{weekday}(?<day>\d\d?)[ -]{month}[ -]{year}(,? {time})?"),
        format!(r"{weekday}{month} +(?<day>\d\d?),? ({time} )?{year}(,? {time})?"),
        format!(r"(?<day>\d\d?)[-/.](?<month>\d\d?)[-/.]{year}(,? {time})?"),
        r"(?<epoch>[12]\d{9})(\.\d+|\d{3})?".to_owned(),
        r"\d\d:(?<minute>\d\d):(?<second>\d\d)([.,]\d+)?".to_owned(),
    ]
});

static EACH_FORM: LazyLock<Vec<Regex>> =
    LazyLock::new(|| FORMS.iter().map(|form| compile(&format!("^{form}$"))).collect());

/// One expression cannot have a name twice, so this one has no names.
static ANY_FORM: LazyLock<Regex> = LazyLock::new(|| {
    let mut alternatives = FORMS.join("|");
    for name in ["name", "year", "month", "day", "epoch", "minute", "second"] {
        alternatives = alternatives.replace(&format!("?<{name}>"), "");
    }
    compile(&alternatives)
});

fn compile(pattern: &str) -> Regex {
    Regex::new(&format!("(?-u){pattern}")).expect("the forms are valid expressions")
}

/// The span of time in which the plain build has run.
pub struct Clock {
    pub start: DateTime<Utc>,
    pub end: DateTime<Utc>,
}

impl Clock {
    pub fn same_but_for_the_time(&self, plain: &[u8], forge: &[u8]) -> bool {
        if plain == forge {
            return true;
        }
        if !ANY_FORM.split(plain).eq(ANY_FORM.split(forge)) {
            return false;
        }
        let mut pairs = ANY_FORM.find_iter(plain).zip(ANY_FORM.find_iter(forge));
        pairs.all(|(plain, forge)| self.are_both_readings(plain.as_bytes(), forge.as_bytes()))
    }

    fn are_both_readings(&self, plain: &[u8], forge: &[u8]) -> bool {
        if plain == forge {
            return true;
        }
        for form in EACH_FORM.iter() {
            if let Some(plain) = form.captures(plain)
                && let Some(forge) = form.captures(forge)
            {
                return self.is_between(&plain, self.start) && self.is_between(&forge, self.start - OLDEST_RESULT);
            }
        }
        false
    }

    /// Whether `reading` can be a time from `earliest` to the end of the plain build, in some time zone.
    fn is_between(&self, reading: &Captures<'_>, earliest: DateTime<Utc>) -> bool {
        let number = |name: &str| std::str::from_utf8(reading.name(name)?.as_bytes()).ok()?.parse::<u32>().ok();
        if let Some(epoch) = number("epoch") {
            return (earliest.timestamp()..=self.end.timestamp()).contains(&epoch.into());
        }
        if let Some(minute) = number("minute") {
            let seconds = i64::from(minute * 60 + number("second").unwrap_or_default());
            return (seconds - earliest.timestamp()).rem_euclid(ZONE_STEP)
                <= self.end.timestamp() - earliest.timestamp();
        }
        let named_month =
            reading.name("name").and_then(|name| MONTHS.iter().position(|it| it.as_bytes() == name.as_bytes()));
        let month = named_month.map(|index| index as u32 + 1).or_else(|| number("month")).unwrap_or_default();
        let day = number("day").unwrap_or_default();
        let year = number("year").unwrap_or_default().cast_signed();
        let days = earliest.date_naive() - Days::new(1)..=self.end.date_naive() + Days::new(1);
        // Americans write the month first.
        let dates = [NaiveDate::from_ymd_opt(year, month, day), NaiveDate::from_ymd_opt(year, day, month)];
        dates.into_iter().flatten().any(|date| days.contains(&date))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn same(plain: &str, forge: &str) -> bool {
        let start: DateTime<Utc> = "2031-03-05T10:20:00Z".parse().unwrap();
        let clock = Clock { start, end: start + chrono::TimeDelta::seconds(30) };
        clock.same_but_for_the_time(plain.as_bytes(), forge.as_bytes())
    }

    #[test]
    fn readings_of_the_clock_match_in_any_form() {
        assert!(same("at 2031-03-05T10:20:07Z.", "at 2031-02-27T23:59:01Z."));
        assert!(same("v1+20310305102007", "v1+20310304080000"));
        assert!(same("Wed Mar  5 11:20:07 CET 2031", "Fri Feb 28 09:00:00 UTC 2031"));
        assert!(same("Wed, 05 Mar 2031 11:20:07 +0100", "Tue, 04 Mar 2031 09:00:00 +0000"));
        assert!(same("03/05/2031", "02/27/2031"));
        assert!(same("1930472407", "1930400000"));
        assert!(same("15:50:07, since 2019-01-01", "01:02:03, since 2019-01-01"));
    }

    #[test]
    fn other_dates_and_other_text_do_not() {
        assert!(!same("2031-03-05", "2000-01-01"));
        assert!(!same("2031-01-10", "2031-03-05"));
        assert!(!same("limit 00:10:00", "limit 00:20:00"));
        assert!(!same("a 2031-03-05", "b 2031-03-04"));
        assert!(!same("2031-03-05", ""));
    }
}
