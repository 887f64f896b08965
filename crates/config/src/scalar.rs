//! Parses numbers and booleans in their common notations.

use serde_json::Value as Json;

/// Above this, a float cannot distinguish adjacent integers.
const MAX_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

fn strip_separators(text: &str) -> Option<String> {
    let text = text.trim();
    (!text.starts_with('_')).then(|| text.replace('_', ""))
}

/// A finite number: `0.5`, `.5`, `1e-4`, `1_000`.
pub(crate) fn parse_float(text: &str) -> Option<f64> {
    strip_separators(text)?
        .parse()
        .ok()
        .filter(|x: &f64| x.is_finite())
}

/// An integer: `30`, `30.0`, `1e6`, `1_000_000`, `0xff`. Leading zeros never mean octal.
pub(crate) fn parse_integer<T: TryFrom<i128>>(text: &str) -> Option<T> {
    let digits = strip_separators(text)?;
    let exact = match digits.strip_prefix("0x") {
        Some(hex) => i128::from_str_radix(hex, 16).ok(),
        None => digits.parse().ok(),
    };
    let parse_float_notation =
        || parse_float(text).filter(|x| x.fract() == 0.0 && x.abs() < MAX_EXACT);
    exact
        .or_else(|| parse_float_notation().map(|x| x as i128))?
        .try_into()
        .ok()
}

fn parse_bool_word(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A boolean: `true`, `yes`, `on` or `1`, or their opposites, in any letter case.
pub(crate) fn parse_bool(text: &str) -> Option<bool> {
    parse_bool_word(text).or(match text.trim() {
        "1" => Some(true),
        "0" => Some(false),
        _ => None,
    })
}

/// The value of unquoted text whose key has no declared type.
pub(crate) fn infer_value(text: &str) -> Json {
    let number = match text.as_bytes() {
        // `007` is more often a label than a number, and still reads as 7 when a number is requested.
        [b'0', b'0'..=b'9', ..] => None,
        _ if text.contains(['.', 'e', 'E']) => parse_float(text).map(Json::from),
        _ => parse_integer::<i64>(text)
            .map(Json::from)
            .or_else(|| parse_integer::<u64>(text).map(Json::from)),
    };
    number
        .or_else(|| parse_bool_word(text).map(Json::from))
        .unwrap_or_else(|| text.into())
}
