//! The list for a review of many hosts: CSV with the columns serial, fingerprint, name and group.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};

use billet_api::identity::Fingerprint;
use billet_api::identity::record::Record;
use billet_api::input::{self, InputError};
use billet_api::name::HostName;
use billet_api::text;

pub const MAX_SIZE: usize = 8 << 20;
const MAX_ROWS: usize = 10_000;
const COLUMNS: [&str; 4] = ["serial", "fingerprint", "name", "group"];
const DELIMITERS: [char; 3] = ['\t', ';', ','];
/// For each column, its own titles and those that count only where it has none of those, as [`bare`] has them.
const TITLES: [[&str; 2]; 4] = [
    ["serial serialnumber", "serialno serialnr serialnum sn servicetag systemserial systemserialnumber chassisserial"],
    ["fingerprint", "fingerprints keyfingerprint hostfingerprint"],
    ["name hostname", "host node nodename machinename servername computername"],
    ["group instancegroup", "groupname instancegroupname nodegroup hostgroup nodepool"],
];

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    pub line: usize,
    pub serial: String,
    pub fingerprint: Fingerprint,
    pub name: Option<HostName>,
    pub group: Option<HostName>,
}

#[derive(Debug, Default)]
pub struct List {
    pub rows: Vec<Row>,
    /// Whatever was passed over, or read otherwise than it was written.
    pub notes: Vec<InputError>,
}

pub fn write(records: &[Record]) -> String {
    let mut list = COLUMNS.join(",") + "\n";
    for record in records {
        let serial = cell(record.statement.facts.best_serial());
        let group = cell(record.instance_group.as_deref().unwrap_or_default());
        list += &format!("{serial},{},{},{group}\n", record.fingerprint(), record.name);
    }
    list
}

/// A host chooses its serial number, and a spreadsheet must take no part of it for a formula. The csv crate quotes only
/// for its own delimiter, while a spreadsheet splits at that of its locale, so all but a plain word is quoted here.
fn cell(text: &str) -> String {
    let mut text = text::plain(text);
    if text.starts_with(['=', '+', '-', '@', '\'', '"']) {
        text.insert(0, '\'');
    }
    if text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)) {
        return text;
    }
    format!("\"{}\"", text.replace('"', "\"\""))
}

/// Whether a file is a list, as opposed to a record.
pub fn is_list(file: &str, bytes: &[u8]) -> bool {
    [".csv", ".tsv"].iter().any(|end| file.to_lowercase().ends_with(end))
        || input::decode_lossy(MAX_SIZE, file, bytes).is_ok_and(|text| text.lines().any(is_head))
}

/// A title's letters and digits, in lower case.
fn bare(title: &str) -> String {
    title.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

fn is_among(title: &str, titles: &str) -> bool {
    let title = bare(title);
    titles.split(' ').any(|known| known == title)
}

fn is_fingerprint_title(cell: &str) -> bool {
    TITLES[1].iter().any(|titles| is_among(cell, titles))
}

fn known_titles<'a>(cells: impl Iterator<Item = &'a str>) -> usize {
    cells.filter(|cell| TITLES.as_flattened().iter().any(|titles| is_among(cell, titles))).count()
}

fn is_head(line: &str) -> bool {
    let cells: Vec<&str> = line.split(DELIMITERS).collect();
    cells.iter().any(|cell| is_fingerprint_title(cell)) && !cells.iter().any(|cell| is_fingerprint(cell))
}

/// As `billet` prints one. A UUID in a note has 32 symbols too, but in five groups.
fn is_fingerprint(cell: &str) -> bool {
    let groups = cell.split(|c: char| !c.is_ascii_alphanumeric()).filter(|group| !group.is_empty()).count();
    matches!(groups, 1 | 8) && trim(cell).parse::<Fingerprint>().is_ok()
}

/// A list that was joined to another has its byte order mark in its first cell.
fn trim(cell: &str) -> &str {
    cell.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\u{feff}'))
}

/// Which column is where, by the last row of titles.
struct Head {
    places: [Option<usize>; 4],
    /// The columns that are read, or have been named as passed over.
    accounted: BTreeSet<usize>,
}

struct Reader<'a> {
    file: &'a str,
    /// Where the present row starts.
    line: usize,
    head: Option<Head>,
    list: List,
    fingerprint_lines: HashMap<Fingerprint, usize>,
    name_lines: BTreeMap<HostName, usize>,
    lowered: BTreeSet<(&'static str, String)>,
}

/// Reads it as spreadsheets save it. Columns may come in any order, with others beside them and a title above.
pub fn read(file: &str, bytes: &[u8]) -> Result<List, InputError> {
    // A note in some Windows code page is no reason to refuse the list.
    let text = input::decode_lossy(MAX_SIZE, file, bytes)?;
    let missing =
        || InputError::new(file, COLUMNS[1], format!("no column has this title; start with {}", COLUMNS.join(",")));
    // A heading above the titles may say "Fingerprints" too.
    let heads = text.lines().filter(|line| is_head(line));
    let titles = heads.min_by_key(|line| Reverse(known_titles(line.split(DELIMITERS)))).ok_or_else(missing)?;
    let delimiter = DELIMITERS.into_iter().max_by_key(|mark| titles.matches(*mark).count()).unwrap_or(',');
    let mut csv = csv::ReaderBuilder::new()
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter as u8)
        .from_reader(text.as_bytes());

    let mut reader = Reader {
        file,
        line: 1,
        head: None,
        list: List::default(),
        fingerprint_lines: HashMap::new(),
        name_lines: BTreeMap::new(),
        lowered: BTreeSet::new(),
    };
    let mut cells = csv::StringRecord::new();
    let mut rest = text.as_str();
    while csv.read_record(&mut cells).map_err(|error| InputError::new(file, "", error))? {
        let after = &text[usize::try_from(csv.position().byte()).unwrap_or(text.len())..];
        let consumed = &rest[..rest.len() - after.len()];
        // The csv crate skips empty lines, and counts them with the row that follows.
        let written = consumed.trim_start_matches('\n');
        reader.line += consumed.len() - written.len();
        reader.check_quotes(written, &cells)?;
        reader.take(&cells.iter().map(trim).collect::<Vec<&str>>())?;
        reader.line += written.matches('\n').count();
        rest = after;
    }
    if reader.list.rows.is_empty() { Err(InputError::new(file, "", "the list has no host")) } else { Ok(reader.list) }
}

impl Reader<'_> {
    fn at_line(&self, field: &str, cause: &str) -> InputError {
        InputError { line: Some(self.line), ..InputError::new(self.file, field, cause) }
    }

    fn note(&mut self, field: &str, cause: &str) {
        self.list.notes.push(self.at_line(field, cause));
    }

    /// A quotation mark at the start of a cell swallows every row up to the next one.
    fn check_quotes(&self, written: &str, cells: &csv::StringRecord) -> Result<(), InputError> {
        if cells.iter().any(|cell| cell.contains('\n')) && !written.matches('"').count().is_multiple_of(2) {
            return Err(self.at_line("", "a quotation mark is not closed"));
        }
        let is_row = |line: &str| line.split(DELIMITERS).any(is_fingerprint);
        let holds_row = |cell: &str| cell.contains('\n') && cell.lines().any(is_row) && !is_fingerprint(cell);
        match cells.iter().position(holds_row) {
            Some(index) => {
                let cause = "this cell holds what looks like another row; remove the quotation marks around it";
                Err(self.at_line(&format!("column {}", index + 1), cause))
            }
            None => Ok(()),
        }
    }

    fn take(&mut self, cells: &[&str]) -> Result<(), InputError> {
        if cells.iter().all(|cell| cell.is_empty()) {
            return Ok(());
        }
        let has_fingerprint = cells.iter().any(|cell| is_fingerprint(cell));
        // Below the first titles, the word by itself may be a note on a host whose fingerprint is missing.
        let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
        let may_be_titles = self.head.is_none() || known_titles(cells.iter().copied()) >= filled.min(2);
        if may_be_titles && !has_fingerprint && cells.iter().any(|cell| is_fingerprint_title(cell)) {
            return self.take_titles(cells);
        }
        let Some(head) = &mut self.head else {
            if has_fingerprint {
                return Err(self.at_line("", "this host is above the titles; the list may have been sorted with them"));
            } else if !cells[0].starts_with("sep=") {
                self.note("", "passed over this row, which is above the titles");
            }
            return Ok(());
        };
        let read = head.places.map(|place| place.and_then(|at| cells.get(at).copied()).unwrap_or_default());
        if read.iter().all(|cell| cell.is_empty()) && !has_fingerprint {
            self.note("", "passed over this row, which has no serial, fingerprint, name or group");
            return Ok(());
        }
        let untitled: Vec<usize> =
            (0..cells.len()).filter(|index| !cells[*index].is_empty() && head.accounted.insert(*index)).collect();
        for index in untitled {
            self.note(&format!("column {}", index + 1), "passed over this column, which has no title");
        }
        self.take_host(read)
    }

    /// Lists that were joined each bring their titles, perhaps in another order.
    fn take_titles(&mut self, titles: &[&str]) -> Result<(), InputError> {
        let mut places = [None; 4];
        for (column, ranks) in TITLES.iter().enumerate() {
            for known in ranks {
                let mut found = (0..titles.len()).filter(|index| is_among(titles[*index], known));
                places[column] = found.next();
                if found.next().is_some() {
                    return Err(self.at_line(COLUMNS[column], "there are two such columns"));
                } else if places[column].is_some() {
                    break;
                }
            }
        }
        if self.head.is_some() {
            self.note("", "this row has titles again, and no host; they apply to the rows below it");
        }
        let accounted: BTreeSet<usize> = (0..titles.len()).filter(|index| !titles[*index].is_empty()).collect();
        for index in accounted.iter().filter(|index| !places.contains(&Some(**index))) {
            let cause = format!("passed over the column {:?}; only {} are read", titles[*index], COLUMNS.join(", "));
            self.note("", &cause);
        }
        self.head = Some(Head { places, accounted });
        Ok(())
    }

    fn take_host(&mut self, [serial, fingerprint, name, group]: [&str; 4]) -> Result<(), InputError> {
        let row = Row {
            line: self.line,
            serial: serial.strip_prefix('\'').unwrap_or(serial).into(),
            fingerprint: fingerprint.parse().map_err(|cause: String| self.at_line("fingerprint", &cause))?,
            name: self.word("name", name)?,
            group: self.word("group", group)?,
        };
        if let Some(other) = self.fingerprint_lines.insert(row.fingerprint, row.line) {
            return Err(self.at_line("fingerprint", &format!("line {other} has it too")));
        } else if let Some(other) = row.name.clone().and_then(|name| self.name_lines.insert(name, row.line)) {
            return Err(self.at_line("name", &format!("line {other} has it too")));
        } else if self.list.rows.len() == MAX_ROWS {
            return Err(self.at_line("", &format!("the limit is {MAX_ROWS} hosts")));
        }
        self.list.rows.push(row);
        Ok(())
    }

    /// Names and groups are in lower case, but spreadsheets give a word a capital letter unasked.
    fn word(&mut self, field: &'static str, written: &str) -> Result<Option<HostName>, InputError> {
        if written.is_empty() {
            return Ok(None);
        }
        let word: HostName = written.to_lowercase().parse().map_err(|cause: String| self.at_line(field, &cause))?;
        if word.as_str() != written && self.lowered.insert((field, written.into())) {
            self.note(field, &format!("{written:?} is read as \"{word}\"; write it so in Fleets, pools and configs"));
        }
        Ok(Some(word))
    }
}

/// Whether a list's serial number is a record's, allowing for a spreadsheet that took it for a number.
pub fn is_same_serial(listed: &str, own: &str) -> bool {
    let number = |text: &str| text.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite());
    // Past 15 digits it rounds, and with an exponent it may show as few as three.
    let slack = if listed.to_uppercase().contains("E+") { 5e-3 } else { 1e-14 };
    let as_number = number(listed).zip(number(own)).is_some_and(|(a, b)| (a - b).abs() <= b.abs() * slack);
    // `collect` has escaped what is invisible, and reading a cell has taken the marks off its ends.
    let core = |serial: &str| text::plain(serial).trim_matches(['\'', '"', ' ']).to_lowercase();
    listed.is_empty() || core(listed) == core(own) || as_number
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: &str = "0000-1111-2222-3333-4444-5555-6666-7777";
    const B: &str = "AAAA-BBBB-CCCC-DDDD-EEEE-FFFF-GGGG-HHHH";

    #[test]
    fn every_spreadsheets_way_of_saving_reads_the_same() {
        let plain = format!("serial,fingerprint,name,group\nS 1,{A},edge-1,edge\n,{B},,\n");
        let wide =
            |text: String| [0xff, 0xfe].into_iter().chain(text.encode_utf16().flat_map(u16::to_le_bytes)).collect();
        let cells = |bytes: &[u8]| {
            assert!(is_list("list", bytes));
            read("list", bytes).unwrap().rows.into_iter().map(|row| Row { line: 0, ..row }).collect::<Vec<Row>>()
        };
        for saved in [
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
            format!("sep=;\nRack 7, as delivered\n{}", plain.replace(',', ";")).into_bytes(),
            format!("Fingerprints\n{}", plain.replace(',', ";")).into_bytes(),
            wide(plain.replace(',', "\t")),
            format!("\n,,,\n{plain},,,\n\n").to_lowercase().replace("s 1", "S 1").into_bytes(),
            format!(
                "\"Name\", Notes ,Fingerprint,Instance group,Serial number\nEdge-1,\"a,\nb\", {A} ,edge,'S 1\n,,{B}"
            )
            .into_bytes(),
            plain.replace("serial,fingerprint,name,group", "Service Tag,Fingerprint,Node name,Group name").into_bytes(),
            plain.replace("serial,fingerprint,name,group", "S/N,Key fingerprint,Host,Node group").into_bytes(),
            plain.replace(B, &B.replace('-', "\u{2013}")).into_bytes(),
            format!("serial,fingerprint,name,group\nS 1,{A},edge-1,edge\n\u{feff}\"Fingerprint\",Name\n{B},\n")
                .into_bytes(),
            [plain.replacen('\n', ",note\n", 1).trim_end().as_bytes(), b",K\xf6ln"].concat(),
        ] {
            assert_eq!(cells(&saved), cells(plain.as_bytes()));
        }
    }

    #[test]
    fn a_fault_is_reported_with_its_line_and_column() {
        for (text, error) in [
            ("serial,name\nx,a".into(), "list: fingerprint: no column has this title"),
            (format!("{A}\nfingerprint\n{B}"), "list:1: this host is above the titles"),
            ("fingerprint,name,Host name".into(), "list:1: name: there are two such columns"),
            ("fingerprint\n".into(), "list: the list has no host"),
            (format!("fingerprint,name\n\n\n{A},a\n,b"), "list:5: fingerprint: a fingerprint has 32"),
            (format!("fingerprint,name\n{A},a b"), "list:2: name: \"a b\" holds ' '"),
            (format!("fingerprint,name\n{A},a\n{A},b"), "list:3: fingerprint: line 2 has it too"),
            (format!("fingerprint,name\n{A},a\n{B},A"), "list:3: name: line 2 has it too"),
            (format!("fingerprint,note\n{A},\"a\n{B},b"), "list:2: a quotation mark is not closed"),
            (
                format!("fingerprint,note\n{A},\"a\n{B},\"\n"),
                "list:2: column 2: this cell holds what looks like another row",
            ),
            (
                format!("note,fingerprint\n\",{A}\n\",{B}\n"),
                "list:2: column 1: this cell holds what looks like another row",
            ),
            (format!("fingerprint,name,note\n{A},a\n,b,fingerprint?"), "list:3: fingerprint: a fingerprint has 32"),
            (format!("fingerprint,name,note\n{A},a\n,,{B}"), "list:3: fingerprint: a fingerprint has 32"),
            (format!("fingerprint,note\n{A},\"a\nb\"\n\nx"), "list:5: fingerprint: a fingerprint has 32"),
        ] {
            let found = read("list", String::as_bytes(&text)).unwrap_err().to_string();
            assert!(found.starts_with(error), "{found}");
        }
    }

    #[test]
    fn whatever_is_passed_over_or_changed_is_named() {
        let text = format!(
            "Rack 7\nname,Node,fingerprint,group,Owner\na,x,{A},Storage,me,extra\n,,,,total\nfingerprint,group\n{B},Storage\n"
        );
        let list = read("list", text.as_bytes()).unwrap();
        let expected = [
            "list:1: passed over this row, which is above the titles",
            "list:2: passed over the column \"Node\"",
            "list:2: passed over the column \"Owner\"",
            "list:3: column 6: passed over this column",
            "list:3: group: \"Storage\" is read as \"storage\"",
            "list:4: passed over this row",
            "list:5: this row has titles again",
        ];
        assert_eq!((list.rows.len(), list.notes.len()), (2, expected.len()), "{list:?}");
        for (note, start) in list.notes.iter().zip(expected) {
            assert!(note.to_string().starts_with(start), "{note}");
        }
    }

    #[test]
    fn no_serial_number_becomes_a_formula_and_each_is_read_back() {
        for (serial, written) in [
            ("LAB-1", "LAB-1"),
            ("x;=1+1", "\"x;=1+1\""),
            ("x =1+1", "\"x =1+1\""),
            ("x\t=1+1", "\"x\\t=1+1\""),
            ("x\";=1+1;\"", "\"x\"\";=1+1;\"\"\""),
            ("-1", "\"'-1\""),
            ("fingerprint", "fingerprint"),
        ] {
            assert_eq!(cell(serial), written);
            let list = read("list", format!("serial,fingerprint\n{written},{A}\n").as_bytes()).unwrap();
            assert!(is_same_serial(&list.rows[0].serial, serial), "{serial}");
        }
    }

    #[test]
    fn a_serial_number_survives_being_taken_for_a_number() {
        for (listed, own, same) in [
            ("123", "00123", true),
            ("1.23457E+11", "123456789012", true),
            ("1,23E+11", "123456789012", true),
            ("12345678901234500", "12345678901234567", true),
            ("123456789013", "123456789012", false),
            ("1234E56", "1235E56", false),
            ("ab-1", "AB-1", true),
            ("AB-2", "AB-1", false),
        ] {
            assert_eq!(is_same_serial(listed, own), same, "{listed}");
        }
    }

    #[test]
    fn fuzz_list() {
        let seed = format!("serial;fingerprint;name;group\r\n\"S;1\";{A};edge-1;edge\r\n1.2E+3;{B};;\r\n");
        billet_fuzz::run(&[seed.into()], |bytes| {
            let _ = is_list("f", bytes);
            let Ok(List { rows, .. }) = read("f", bytes) else { return false };
            let distinct = std::collections::HashSet::<Fingerprint>::from_iter(rows.iter().map(|row| row.fingerprint));
            assert_eq!(distinct.len(), rows.len());
            true
        });
    }
}
