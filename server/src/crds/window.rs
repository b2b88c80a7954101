//! A maintenance window, by the wall clock of a place.

use std::fmt;

use billet_api::text;
use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const DAYS: [&str; 7] = ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Window {
    /// Those on which it opens; all, if there are none.
    #[serde(default)]
    days: Vec<String>,
    start: String,
    /// On the next day, if it is not after the start.
    end: String,
    time_zone: String,
}

struct Parsed {
    /// From 0 for Monday.
    days: Vec<usize>,
    start: Time,
    end: Time,
    zone: TimeZone,
}

impl Window {
    fn parse(&self) -> Result<Parsed, (&'static str, String)> {
        let time = |field: &'static str, given: &str| {
            Time::strptime("%H:%M", given.trim()).map_err(|_| (field, format!("`{given}` is not a time such as 02:30")))
        };
        let day = |given: &String| {
            let word = given.trim().to_lowercase();
            let found = DAYS.iter().position(|day| word.len() >= 3 && day.starts_with(&word));
            found.ok_or_else(|| ("days", format!("`{given}` is not a day such as Sat")))
        };
        let zone = TimeZone::get(self.time_zone.trim()).ok().filter(|zone| !zone.is_unknown());
        Ok(Parsed {
            days: self.days.iter().map(day).collect::<Result<_, _>>()?,
            start: time("start", &self.start)?,
            end: time("end", &self.end)?,
            zone: zone
                .ok_or_else(|| ("timeZone", format!("`{}` is not a zone such as Europe/Oslo", self.time_zone)))?,
        })
    }

    /// Gives the field at fault, and the cause.
    pub fn check(&self) -> Result<(), (&'static str, String)> {
        self.parse().map(drop)
    }

    /// `now` is in Unix seconds.
    pub fn is_open(&self, now: u64) -> bool {
        let now = i64::try_from(now).ok().and_then(|now| Timestamp::from_second(now).ok());
        let Some((Parsed { days, start, end, zone }, now)) = self.parse().ok().zip(now) else { return false };
        let local = zone.to_datetime(now);
        let (today, time) = (usize::from(local.weekday().to_monday_zero_offset().unsigned_abs()), local.time());
        let opens_on = |day: usize| days.is_empty() || days.contains(&(day % 7));
        match start < end {
            true => opens_on(today) && (start..end).contains(&time),
            false => (opens_on(today) && time >= start) || (opens_on(today + 6) && time < end),
        }
    }
}

impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let days = if self.days.is_empty() { "daily".into() } else { text::list(&self.days) };
        write!(f, "{days} from {} to {} in {}", self.start, self.end, self.time_zone)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn window(days: &str, start: &str, end: &str, zone: &str) -> Window {
        let days = days.split_whitespace().map(String::from).collect();
        Window { days, start: start.into(), end: end.into(), time_zone: zone.into() }
    }

    #[test]
    fn it_follows_the_local_clock_over_midnight_and_summer_time() {
        let (night, sunday) =
            (window("sat", "22:00", "4:00", "Europe/Oslo"), window("Sunday", "00:00", "00:00", "Asia/Tokyo"));
        for (window, utc, is_open) in [
            (&night, "2027-01-02T20:59:59Z", false),
            (&night, "2027-01-02T21:00:00Z", true),
            (&night, "2027-01-03T02:59:00Z", true),
            (&night, "2027-01-03T03:00:00Z", false),
            (&night, "2027-01-03T21:30:00Z", false),
            (&night, "2027-01-02T01:00:00Z", false),
            // The night in which the clocks go forward.
            (&night, "2027-03-28T01:59:00Z", true),
            (&night, "2027-03-28T02:00:00Z", false),
            (&sunday, "2027-01-02T15:00:00Z", true),
            (&sunday, "2027-01-03T15:00:00Z", false),
        ] {
            let now = utc.parse::<Timestamp>().unwrap().as_second().try_into().unwrap();
            assert_eq!(window.is_open(now), is_open, "{window} at {utc}");
        }
    }

    #[test]
    fn what_is_not_understood_is_refused() {
        for (window, field) in [
            (window("s", "01:00", "02:00", "UTC"), "days"),
            (window("", "25:00", "02:00", "UTC"), "start"),
            (window("", "01:00", "2pm", "UTC"), "end"),
            (window("", "01:00", "02:00", "Europe/Olso"), "timeZone"),
        ] {
            assert_eq!((window.check().unwrap_err().0, window.is_open(5400)), (field, false));
        }
    }
}
