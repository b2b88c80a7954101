//! The list for a review of many hosts: CSV with the columns serial, fingerprint, name and group.

use anyhow::Result;
use billet_api::identity::Fingerprint;
use billet_api::input::{self, InputError};
use billet_api::name::HostName;
use billet_api::record::Record;

pub const MAX_SIZE: usize = 2 << 20;
const MAX_ROWS: usize = 10_000;
const COLUMNS: [&str; 4] = ["serial", "fingerprint", "name", "group"];

#[derive(Debug, PartialEq, Eq)]
pub struct Row {
    pub line: usize,
    pub serial: String,
    pub fingerprint: Fingerprint,
    pub name: Option<HostName>,
    pub group: Option<HostName>,
}

pub fn write(records: &[Record]) -> Result<String> {
    let mut list = csv::Writer::from_writer(Vec::new());
    list.write_record(COLUMNS)?;
    for record in records {
        // A host chooses its serial number, and a spreadsheet must not take that for a formula.
        let as_text = |text: &str| {
            let text = billet_api::text::plain(text);
            if text.starts_with(['=', '+', '-', '@', '\'']) { format!("'{text}") } else { text }
        };
        let (serial, group) =
            (record.statement.facts.best_serial(), record.instance_group.as_deref().unwrap_or_default());
        list.write_record([
            as_text(serial),
            record.fingerprint().to_string(),
            record.name.to_string(),
            as_text(group),
        ])?;
    }
    Ok(String::from_utf8(list.into_inner()?)?)
}

/// Whether a file is a list, as opposed to a record.
pub fn is_list(file: &str, bytes: &[u8]) -> bool {
    let text = input::decode_up_to(MAX_SIZE, file, bytes).unwrap_or_else(|_| String::from_utf8_lossy(bytes).into());
    [".csv", ".tsv"].iter().any(|end| file.to_lowercase().ends_with(end)) || text.lines().any(is_head)
}

fn is_head(line: &str) -> bool {
    line.split([',', ';', '\t']).any(|cell| cell.trim().trim_matches('"').trim().eq_ignore_ascii_case(COLUMNS[1]))
}

/// Reads it as spreadsheets save it. Columns may come in any order, with others beside them and a title above.
pub fn read(file: &str, bytes: &[u8]) -> Result<Vec<Row>, InputError> {
    // A note in some Windows code page is no reason to refuse the list.
    let is_wide = bytes.starts_with(b"\xff\xfe") || bytes.starts_with(b"\xfe\xff");
    let mended = String::from_utf8_lossy(bytes);
    let text = input::decode_up_to(MAX_SIZE, file, if is_wide { bytes } else { mended.as_bytes() })?;
    let missing =
        || InputError::new(file, COLUMNS[1], format!("no column has this title; start with {}", COLUMNS.join(",")));
    let head = text.lines().find(|line| is_head(line)).ok_or_else(missing)?;
    let delimiter = [b'\t', b';', b','].into_iter().max_by_key(|mark| head.bytes().filter(|byte| byte == mark).count());
    let mut reader = csv::ReaderBuilder::new();
    reader.has_headers(false).flexible(true).delimiter(delimiter.unwrap_or(b','));

    let (mut columns, mut rows): (Option<[Option<usize>; 4]>, Vec<Row>) = (None, Vec::new());
    let (mut counted, mut line) = (0, 1);
    for cells in reader.from_reader(text.as_bytes()).records() {
        let cells = cells.map_err(|error| InputError::new(file, "", error))?;
        // The reader's position lies before any empty lines that it has skipped.
        let start = cells.position().and_then(|position| usize::try_from(position.byte()).ok()).unwrap_or(counted);
        let start = text.len() - text[start..].trim_start_matches('\n').len();
        (line, counted) = (line + text[counted..start].matches('\n').count(), start);
        let fail = |field: &str, cause: &str| InputError { line: Some(line), ..InputError::new(file, field, cause) };
        let cells: Vec<&str> = cells.iter().map(|cell| cell.trim().trim_matches('"').trim()).collect();
        let Some(places) = columns else {
            if cells.iter().any(|cell| is_head(cell)) {
                columns = Some(find_columns(&cells).map_err(|field| fail(field, "there are two such columns"))?);
            } else if cells.iter().any(|cell| cell.matches('-').count() == 7 && cell.parse::<Fingerprint>().is_ok()) {
                return Err(fail("", "this host is above the titles; the list may have been sorted with them"));
            }
            continue;
        };
        if cells.iter().any(|cell| cell.contains('\n')) && !text[start..].matches('"').count().is_multiple_of(2) {
            return Err(fail("", "a quotation mark is not closed"));
        }
        let [serial, fingerprint, name, group] =
            places.map(|place| place.and_then(|at| cells.get(at)).map_or("", |cell| cell));
        if [serial, fingerprint, name, group].concat().is_empty() {
            continue;
        }
        // Spreadsheets give a word a capital letter unasked.
        let word = |field: &str, text: &str| {
            (!text.is_empty())
                .then(|| text.to_lowercase().parse())
                .transpose()
                .map_err(|cause: String| fail(field, &cause))
        };
        let row = Row {
            line,
            serial: serial.strip_prefix('\'').unwrap_or(serial).into(),
            fingerprint: fingerprint.parse().map_err(|cause: String| fail("fingerprint", &cause))?,
            name: word("name", name)?,
            group: word("group", group)?,
        };
        if let Some(other) = rows.iter().find(|other| other.fingerprint == row.fingerprint) {
            return Err(fail("fingerprint", &format!("line {} has it too", other.line)));
        } else if let Some(other) = rows.iter().find(|other| other.name.is_some() && other.name == row.name) {
            return Err(fail("name", &format!("line {} has it too", other.line)));
        } else if rows.len() == MAX_ROWS {
            return Err(fail("", &format!("the limit is {MAX_ROWS} hosts")));
        }
        rows.push(row);
    }
    if rows.is_empty() { Err(InputError::new(file, "", "the list has no host")) } else { Ok(rows) }
}

/// An error names a column that is there twice.
fn find_columns(head: &[&str]) -> Result<[Option<usize>; 4], &'static str> {
    let titles: Vec<String> = head.iter().map(|title| title.to_lowercase().replace([' ', '_', '-'], "")).collect();
    let mut places = [None; 4];
    for (index, title) in titles.iter().enumerate() {
        let title = match title.as_str() {
            "serialnumber" => "serial",
            "hostname" => "name",
            "instancegroup" => "group",
            other => other,
        };
        if let Some(column) = COLUMNS.iter().position(|known| *known == title)
            && places[column].replace(index).is_some()
        {
            return Err(COLUMNS[column]);
        }
    }
    Ok(places)
}

/// Whether a list's serial number is a record's, allowing for a spreadsheet that took it for a number.
pub fn is_same_serial(listed: &str, own: &str) -> bool {
    let number = |text: &str| text.replace(',', ".").parse::<f64>().ok().filter(|number| number.is_finite());
    // Past 15 digits it rounds, and with an exponent it may show as few as three.
    let slack = if listed.contains(['E', 'e']) { 5e-3 } else { 1e-14 };
    let as_number = number(listed).zip(number(own)).is_some_and(|(a, b)| (a - b).abs() <= b.abs() * slack);
    listed.is_empty() || listed.eq_ignore_ascii_case(own.trim_start_matches('\'')) || listed == own || as_number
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
            read("list", bytes).unwrap().into_iter().map(|row| Row { line: 0, ..row }).collect::<Vec<Row>>()
        };
        for saved in [
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into_bytes(),
            format!("sep=;\nRack 7, as delivered\n{}", plain.replace(',', ";")).into_bytes(),
            wide(plain.replace(',', "\t")),
            format!("\n,,,\n{plain},,,\n\n").to_lowercase().replace("s 1", "S 1").into_bytes(),
            format!(
                "\"Name\", Notes ,Fingerprint,Instance group,Serial number\nEdge-1,\"a,\nb\", {A} ,edge,'S 1\n,,{B}"
            )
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
        ] {
            let found = read("list", String::as_bytes(&text)).unwrap_err().to_string();
            assert!(found.starts_with(error), "{found}");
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
            ("ab-1", "AB-1", true),
            ("AB-2", "AB-1", false),
        ] {
            assert_eq!(is_same_serial(listed, own), same, "{listed}");
        }
    }
}
