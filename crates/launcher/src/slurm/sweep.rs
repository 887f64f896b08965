//! Expands overrides in the syntax of Hydra's `--multirun` into the runs of a sweep.

use anyhow::{Context, Result, bail, ensure};
use baton_data::random::Rng;

/// Slurm's default `MaxArraySize` allows one more.
const MAX_RUN_COUNT: usize = 1000;
/// `GENERAL.RUN_NAME` allows 200 bytes, and a run's other files add a few.
const MAX_NAME_BYTES: usize = 160;
/// Hydra's sweep functions other than `choice` and `range`.
const UNSUPPORTED_FUNCTIONS: [&str; 9] = [
    "glob", "interval", "sort", "shuffle", "tag", "int", "float", "str", "bool",
];

/// One combination of the swept values.
#[derive(Debug, Clone, Default)]
pub struct SweepPoint {
    /// All overrides, each with one value.
    pub overrides: Vec<String>,
    /// Those of `overrides` whose key has several values.
    pub swept_overrides: Vec<String>,
}

impl SweepPoint {
    /// `base_name`, followed by the swept overrides. It depends on neither the index nor the order
    /// of the arguments, so a sweep with more values resumes the runs that it shares with this one.
    pub fn format_run_name(&self, base_name: &str) -> String {
        let mut labels = Vec::from_iter(
            (self.swept_overrides.iter()).map(|argument| argument.trim_start_matches('+')),
        );
        labels.sort_unstable();
        let suffix = labels.join(",");
        let is_portable = |c: char| c.is_alphanumeric() || "=,.+-_".contains(c);
        let name = format!("{base_name}-{}", suffix.replace(|c| !is_portable(c), "_"));
        if suffix.chars().all(is_portable) && name.len() <= MAX_NAME_BYTES {
            return name;
        }
        // The hash distinguishes values that differ only in replaced or truncated characters.
        let hash = Rng::new(0, &format!("{base_name}-{suffix}"), 0, 0).next_u64() as u32;
        let prefix = &name[..name.floor_char_boundary(MAX_NAME_BYTES)];
        format!("{prefix}-{hash:08x}")
    }
}

/// The Cartesian product of the values in `overrides`. As in Hydra, the last key varies fastest.
pub fn expand_sweep(overrides: &[String]) -> Result<Vec<SweepPoint>> {
    let mut points = vec![SweepPoint::default()];
    for argument in baton_config::normalize_overrides(overrides)? {
        let alternatives = match argument.split_once('=') {
            Some((key, text)) => parse_values(text)
                .with_context(|| format!("override `{argument}`"))?
                .iter()
                .map(|value| format!("{key}={value}"))
                .collect(),
            None => vec![argument.clone()],
        };
        ensure!(
            points.len() * alternatives.len() <= MAX_RUN_COUNT,
            "with override `{argument}`, the sweep has more than {MAX_RUN_COUNT} runs"
        );
        let is_swept = alternatives.len() > 1;
        let extend_point = |point: &SweepPoint, alternative: &String| {
            let mut point = point.clone();
            point.overrides.push(alternative.clone());
            (point.swept_overrides).extend(is_swept.then(|| alternative.clone()));
            point
        };
        points = (points.iter())
            .flat_map(|point| (alternatives.iter()).map(move |value| extend_point(point, value)))
            .collect();
    }
    Ok(points)
}

/// Parses `A,B`, `choice(A,B)`, `range(START,STOP,STEP)` or a single value.
fn parse_values(text: &str) -> Result<Vec<String>> {
    let values = split_values(text)?;
    let call = match &values[..] {
        [value] => (value.strip_suffix(')')).and_then(|call| call.split_once('(')),
        _ => None,
    };
    match call {
        Some(("choice", arguments)) => split_values(arguments),
        Some(("range", arguments)) => expand_range(arguments),
        Some((name, _)) if UNSUPPORTED_FUNCTIONS.contains(&name) => {
            bail!("Hydra's {name}() is not supported; expected A,B or choice(A,B) or range(A,B)")
        }
        _ => Ok(values),
    }
}

/// Splits `text` at each comma that is neither escaped nor inside brackets or quotes.
fn split_values(text: &str) -> Result<Vec<String>> {
    let (mut values, mut value) = (Vec::new(), String::new());
    let (mut depth, mut open_quote) = (0usize, None);
    let mut characters = text.chars().peekable();
    while let Some(character) = characters.next() {
        match (character, open_quote) {
            ('\\', None) if characters.next_if_eq(&',').is_some() => {
                value.push(',');
                continue;
            }
            ('\\', Some('"')) => {
                value.push(character);
                value.extend(characters.next());
                continue;
            }
            (_, Some(quote)) if character == quote => open_quote = None,
            (_, Some(_)) => {}
            // An apostrophe inside a word opens no quotation.
            ('\'' | '"', None) if !value.ends_with(char::is_alphanumeric) => {
                open_quote = Some(character);
            }
            ('(' | '[' | '{', None) => depth += 1,
            (')' | ']' | '}', None) => depth = depth.saturating_sub(1),
            (',', None) if depth == 0 => {
                values.push(std::mem::take(&mut value));
                continue;
            }
            _ => {}
        }
        value.push(character);
    }
    ensure!(
        depth == 0 && open_quote.is_none(),
        "a bracket or a quotation is not closed"
    );
    values.push(value);
    let values = Vec::from_iter(values.iter().map(|value| value.trim().to_owned()));
    ensure!(
        values.len() == 1 || !values.iter().any(String::is_empty),
        "a value is empty; write null to unset the key"
    );
    Ok(values)
}

/// The values of Python's `range(arguments)`, which may also be decimals.
fn expand_range(arguments: &str) -> Result<Vec<String>> {
    let parse_number = |text: &str| text.trim().parse().ok().filter(|x: &f64| x.is_finite());
    let numbers: Option<Vec<f64>> = arguments.split(',').map(parse_number).collect();
    let (start, stop, step) = match numbers.as_deref() {
        Some(&[stop]) => (0.0, stop, 1.0),
        Some(&[start, stop]) => (start, stop, 1.0),
        Some(&[start, stop, step]) if step != 0.0 => (start, stop, step),
        _ => bail!("expected range(STOP) or range(START,STOP[,STEP]), with a nonzero STEP"),
    };
    // Both tolerances remove the rounding errors of binary fractions, as in 3 × 0.1.
    let count = ((stop - start) / step - 1e-9).ceil();
    let decimal_count = (9.0 - step.abs().log10()) as usize;
    ensure!(
        (1.0..=MAX_RUN_COUNT as f64).contains(&count),
        "the range has {} values; expected 1 to {MAX_RUN_COUNT}",
        count.max(0.0).abs()
    );
    let format_value = |index: usize| {
        let rounded: f64 = format!("{:.decimal_count$}", start + index as f64 * step).parse()?;
        // The addition turns -0 into 0.
        Ok((rounded + 0.0).to_string())
    };
    (0..count as usize).map(format_value).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    fn expand(arguments: &[&str]) -> Result<Vec<SweepPoint>> {
        expand_sweep(&Vec::from_iter(arguments.iter().map(|&text| text.into())))
    }

    #[test]
    fn values_are_parsed_as_in_hydra() {
        for (text, expected) in [
            ("1e-4, 3e-4", &["1e-4", "3e-4"][..]),
            ("[1,2],[3]", &["[1,2]", "[3]"]),
            ("{A: 1, B: 2},{A: 3}", &["{A: 1, B: 2}", "{A: 3}"]),
            (r#"'a,b',"c\",d""#, &["'a,b'", r#""c\",d""#]),
            (r"a\,b,it's,c", &["a,b", "it's", "c"]),
            ("${oc.env:A,b}", &["${oc.env:A,b}"]),
            ("choice(sgd,adamw)", &["sgd", "adamw"]),
            ("range(3)", &["0", "1", "2"]),
            ("range(5,0,-2)", &["5", "3", "1"]),
            (
                "range(-0.3,0.15,0.1)",
                &["-0.3", "-0.2", "-0.1", "0", "0.1"],
            ),
            ("range(0.1,0.4,0.1)", &["0.1", "0.2", "0.3"]),
            ("", &[""]),
        ] {
            assert_eq!(parse_values(text).unwrap(), expected, "{text}");
        }
    }

    #[test]
    fn invalid_sweeps_are_reported() {
        for (arguments, expected) in [
            (&["A=1,,2"][..], "`A=1,,2`: a value is empty"),
            (&["A=[1,2"], "not closed"),
            (&["A=range(1,2,0)"], "nonzero STEP"),
            (&["A=range(x)"], "expected range(STOP)"),
            (&["A=range(2,1)"], "has 0 values"),
            (&["A=range(1e18)"], "expected 1 to 1000"),
            (&["A=glob(*)"], "glob() is not supported"),
            (&["A=range(40)", "B=range(40)"], "more than 1000 runs"),
        ] {
            let error = format!("{:#}", expand(arguments).unwrap_err());
            assert!(error.contains(expected), "{error}");
        }
    }

    #[test]
    fn last_key_varies_fastest_and_names_ignore_the_order() {
        let points = expand(&["+B=1,2", "~C", "D", "0", "A", "x,y"]).unwrap();
        assert_eq!(points[1].overrides, ["+B=1", "~C", "D=0", "A=y"]);
        let names = Vec::from_iter(points.iter().map(|point| point.format_run_name("r")));
        assert_eq!(names, ["r-A=x,B=1", "r-A=y,B=1", "r-A=x,B=2", "r-A=y,B=2"]);
    }

    #[test]
    fn different_values_have_different_valid_names() {
        let mut rng = fastrand::Rng::with_seed(5);
        let fragments = ["/", "_", " ", "\\", "$", "é", &"x".repeat(90)];
        let values: HashSet<String> = (0..500)
            .map(|_| (0..4).map(|_| rng.choice(fragments).unwrap()).collect())
            .collect();
        let format_name = |value| {
            let point = SweepPoint {
                overrides: Vec::new(),
                swept_overrides: vec![format!("A={value}")],
            };
            point.format_run_name("run")
        };
        let names: HashSet<_> = values.iter().map(format_name).collect();
        assert_eq!(names.len(), values.len());
        for name in names {
            assert!(name.len() <= 200 && !name.contains(['/', '\\', '$', ' ']));
        }
    }
}
