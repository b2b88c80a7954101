//! Figures, and how they are shown.

use std::time::Duration;

use serde_json::{Value, json};

pub struct Measure {
    pub name: String,
    pub value: f64,
    unit: &'static str,
    limit: Option<f64>,
    /// The least and the most, if the value is a median.
    spread: Option<[f64; 2]>,
    /// Whether a miss fails the run.
    is_binding: bool,
}

fn round(value: f64) -> f64 {
    (value * 1000.0).round() / 1000.0
}

pub fn measure(name: &str, value: f64, unit: &'static str, limit: Option<f64>) -> Measure {
    Measure { name: name.into(), value: round(value), unit, limit, spread: None, is_binding: true }
}

/// One whose limit depends too much on the machine to fail a run.
pub fn target(name: &str, value: f64, unit: &'static str, limit: f64) -> Measure {
    Measure { is_binding: false, ..measure(name, value, unit, Some(limit)) }
}

/// One thing, measured several times.
#[derive(Default)]
pub struct Runs(Vec<f64>);

impl Runs {
    pub fn add(&mut self, value: f64) {
        self.0.insert(self.0.partition_point(|other| *other < value), value);
    }

    pub fn add_time(&mut self, time: Duration) {
        self.add(time.as_secs_f64());
    }

    /// Not a number if there was no run.
    pub fn median(&self) -> f64 {
        let at = |index: usize| self.0.get(index).copied().unwrap_or(f64::NAN);
        at(self.0.len().saturating_sub(1) / 2).midpoint(at(self.0.len() / 2))
    }

    pub fn measure(&self, name: &str, unit: &'static str, limit: Option<f64>) -> Measure {
        let spread = self.0.first().zip(self.0.last()).map(|(least, most)| [round(*least), round(*most)]);
        Measure { spread, ..measure(name, self.median(), unit, limit) }
    }
}

impl Measure {
    fn is_met(&self) -> bool {
        self.limit.is_none_or(|limit| self.value <= limit)
    }

    pub fn fails(&self) -> bool {
        self.is_binding && !self.is_met()
    }

    pub fn to_json(&self) -> Value {
        let mut value = json!({ "name": self.name, "value": self.value, "unit": self.unit });
        if let Some(limit) = self.limit {
            value["limit"] = limit.into();
        }
        if let Some([least, most]) = self.spread {
            (value["min"], value["max"]) = (least.into(), most.into());
        }
        value
    }

    pub fn row(&self) -> String {
        let Self { name, value, unit, .. } = self;
        let spread = self.spread.map(|[least, most]| format!("({least} to {most}) ")).unwrap_or_default();
        let verdict = if self.is_met() { "met" } else { "MISSED" };
        let verdict = self.limit.map(|limit| format!("at most {limit}: {verdict}")).unwrap_or_default();
        format!("{}\n", format!("{name:26} {value:8.3} {unit:6} {spread}{verdict}").trim_end())
    }
}

/// A bar for each name, in which each stretch has its own mark and ends at so many seconds.
pub fn picture(bars: &[(&str, Vec<(char, f64)>)]) -> String {
    const WIDTH: u8 = 80;
    let end = |stretches: &[(char, f64)]| stretches.last().map_or(0.0, |(_, end)| *end);
    let longest = bars.iter().map(|(_, stretches)| end(stretches)).fold(0.0, f64::max);
    let bar = |(name, stretches): &(&str, Vec<(char, f64)>)| {
        let times = (0..WIDTH).map(|column| (f64::from(column) + 0.5) / f64::from(WIDTH) * longest);
        let marks = times.filter_map(|time| Some(stretches.iter().find(|(_, end)| time < *end)?.0));
        format!("{name:11} {} {:.1} s\n", marks.collect::<String>(), end(stretches))
    };
    bars.iter().map(bar).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_shows_the_median_the_spread_and_the_verdict() {
        let mut runs = Runs::default();
        assert!(runs.measure("a", "s", Some(1.0)).fails());
        [9.0, 1.0, 2.0, 4.0].into_iter().for_each(|value| runs.add(value));
        let words = runs.measure("a", "s", Some(2.5)).row();
        assert_eq!(Vec::from_iter(words.split_whitespace()).join(" "), "a 3.000 s (1 to 9) at most 2.5: MISSED");
        assert!(!target("a", 2.0, "ratio", 1.0).fails());
    }

    #[test]
    fn bars_share_one_scale() {
        let text = picture(&[("a", vec![('.', 1.0), ('#', 4.0)]), ("b", vec![('=', 8.0)])]);
        assert_eq!(['#', '='].map(|mark| text.matches(mark).count()), [30, 80]);
    }
}
