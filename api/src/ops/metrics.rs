//! Prometheus's text format, for samples that have at most one label.

use std::fmt::Write;

pub const MEDIA_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

#[derive(Default)]
pub struct Page(pub String);

impl Page {
    pub fn one(&mut self, name: &str, help: &str, value: f64) {
        self.head(name, help);
        let _ = writeln!(self.0, "{name} {value}");
    }

    pub fn by(&mut self, name: &str, help: &str, label: &str, samples: &[(&str, f64)]) {
        self.head(name, help);
        for (text, value) in samples {
            let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            let _ = writeln!(self.0, "{name}{{{label}=\"{text}\"}} {value}");
        }
    }

    /// The usual measures of a process, from the text of its `/proc/PID/stat`.
    pub fn process(&mut self, stat: &str) {
        let field = |number: usize| stat.rsplit_once(") ")?.1.split(' ').nth(number - 3)?.parse::<f64>().ok();
        if let (Some(user), Some(system), Some(pages)) = (field(14), field(15), field(24)) {
            self.one("process_cpu_seconds_total", "Processor time used.", (user + system) / 100.0);
            self.one("process_resident_memory_bytes", "Resident memory.", pages * 4096.0);
        }
    }

    /// A name that ends in `_total` is a counter's.
    fn head(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_cannot_end_its_line() {
        let mut page = Page::default();
        page.by("a_total", "A.", "part", &[("x\"} 1\nb\\", 2.0)]);
        assert_eq!(page.0, "# HELP a_total A.\n# TYPE a_total counter\na_total{part=\"x\\\"} 1\\nb\\\\\"} 2\n");
    }

    #[test]
    fn a_process_is_read_past_its_name() {
        let mut page = Page::default();
        page.process("7 (a) b) S 1 7 7 0 -1 0 0 0 0 0 150 50 0 0 20 0 1 0 9 1000 3 0");
        assert!(page.0.contains("total 2\n") && page.0.ends_with("bytes 12288\n"), "{}", page.0);
    }
}
