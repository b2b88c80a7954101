//! Parses TOML, but only after measuring how deeply it nests.
//!
//! The `toml` crate limits the parts of a key and the levels of brackets each by itself. Together they still make
//! tables thousands deep, which overflow the stack when they are converted or dropped.

use toml::Table;
use toml_parser::lexer::TokenKind;

use crate::input::{self, InputError};

/// For a table's header, and again for what is below it. No key of a config is deeper than 6.
const MAX_DEPTH: usize = 32;

/// The offset at which a text gets deeper than the limit, if it does.
pub(super) fn too_deep_at(text: &str) -> Option<usize> {
    // The token that closes each open bracket, and the depth inside it.
    let mut open: Vec<(TokenKind, usize)> = Vec::new();
    let mut depth = 0;
    for token in toml_parser::Source::new(text).lex() {
        match token.kind() {
            TokenKind::Dot => depth += 1,
            TokenKind::LeftSquareBracket => {
                depth += 1;
                open.push((TokenKind::RightSquareBracket, depth));
            }
            TokenKind::LeftCurlyBracket => {
                depth += 1;
                open.push((TokenKind::RightCurlyBracket, depth));
            }
            TokenKind::Comma => depth = open.last().map_or(depth, |(_, inside)| *inside),
            TokenKind::Newline if open.is_empty() => depth = 0,
            kind => drop(open.pop_if(|(closer, _)| *closer == kind)),
        }
        if depth > MAX_DEPTH {
            return Some(token.span().start());
        }
    }
    None
}

/// Reads any TOML file that comes from outside. `file` names it in errors.
pub fn parse_toml(file: &str, text: &str) -> Result<Table, InputError> {
    let line_at = |offset: usize| input::line_at(text.as_bytes(), offset);
    if let Some(offset) = too_deep_at(text) {
        let cause = format!("keys and brackets are nested deeper than the limit of {MAX_DEPTH}");
        return Err(InputError { line: Some(line_at(offset)), ..InputError::new(file, "", cause) });
    }
    text.parse().map_err(|error: toml::de::Error| {
        let line = error.span().map(|span| line_at(span.start));
        let key = line.and_then(|line| text.lines().nth(line - 1)?.split_once('=')).map_or("", |(key, _)| key);
        InputError { line, ..InputError::new(file, key.trim(), format!("not valid TOML: {}", error.message())) }
    })
}
