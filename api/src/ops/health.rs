//! How a machine's hardware fares.

use serde::{Deserialize, Serialize};

/// This near to its critical temperature, a part is about to slow down or switch the machine off.
const HEAT_MARGIN: i32 = 5;
/// A few in a long life are nothing. So many in one boot are a module that is failing.
const MAX_CORRECTED: u64 = 100;
const MAX_WEAR: u32 = 95;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Health {
    /// The hottest sensor of each chip.
    pub temperatures: Vec<Temperature>,
    /// Since the boot. `None` where no driver counts them.
    pub memory_errors: Option<MemoryErrors>,
    pub disks: Vec<Wear>,
    /// The revision that the processor runs.
    pub microcode: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Temperature {
    pub sensor: String,
    pub celsius: i32,
    pub critical: Option<i32>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MemoryErrors {
    pub corrected: u64,
    pub uncorrected: u64,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Wear {
    pub disk: String,
    /// Of the writes that it is made for, by its own estimate.
    pub percent_used: u32,
    /// What it says is wrong with it.
    pub warnings: Vec<String>,
}

impl Temperature {
    pub fn is_too_hot(&self) -> bool {
        self.critical.is_some_and(|critical| self.celsius >= critical - HEAT_MARGIN)
    }
}

impl Health {
    /// They hold no number that changes by the minute.
    pub fn faults(&self) -> Vec<String> {
        let hot = self.temperatures.iter().filter(|one| one.is_too_hot());
        let mut faults: Vec<String> = hot.map(|one| format!("{} is overheating", one.sensor)).collect();
        match self.memory_errors.unwrap_or_default() {
            MemoryErrors { uncorrected: 1.., .. } => {
                faults.push("the memory has had errors that could not be corrected".into())
            }
            MemoryErrors { corrected: MAX_CORRECTED.., .. } => faults.push("the memory keeps having errors".into()),
            _ => {}
        }
        for Wear { disk, percent_used, warnings } in &self.disks {
            faults.extend((*percent_used >= MAX_WEAR).then(|| format!("{disk} is worn out")));
            faults.extend(warnings.iter().map(|warning| format!("{disk} says that {warning}")));
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_failing_is_named() {
        let heat = |celsius, critical| Health {
            temperatures: vec![Temperature { sensor: "cpu".into(), celsius, critical }],
            ..Health::default()
        };
        let memory = |corrected, uncorrected| Health {
            memory_errors: Some(MemoryErrors { corrected, uncorrected }),
            ..Health::default()
        };
        let disk = |percent_used, warnings: &[&str]| Health {
            disks: vec![Wear {
                disk: "a".into(),
                percent_used,
                warnings: warnings.iter().map(ToString::to_string).collect(),
            }],
            ..Health::default()
        };
        for (health, expected) in [
            (heat(94, Some(100)), ""),
            (heat(95, Some(100)), "cpu is overheating"),
            (heat(120, None), ""),
            (memory(99, 0), ""),
            (memory(100, 0), "the memory keeps having errors"),
            (memory(0, 1), "the memory has had errors that could not be corrected"),
            (disk(94, &[]), ""),
            (disk(130, &["it is read-only"]), "a is worn out, a says that it is read-only"),
        ] {
            assert_eq!(crate::text::list(health.faults()), expected);
        }
    }
}
