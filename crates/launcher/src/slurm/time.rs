//! Slurm's duration format.

/// Parses seconds from `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`.
pub fn parse_duration(text: &str) -> Option<u64> {
    let parse_integer = |text: &str| {
        let is_all_digits = text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<u32>()
            .ok()
            .filter(|_| is_all_digits)
            .map(u64::from)
    };
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(parse_integer(days)?), clock),
        None => (None, text),
    };
    let parts: Vec<u64> = clock.split(':').map(parse_integer).collect::<Option<_>>()?;
    let units: &[u64] = match parts.len() {
        1 | 2 if days.is_none() => &[60, 1],
        1..=3 => &[3600, 60, 1],
        _ => return None,
    };
    let clock_seconds: u64 = parts
        .iter()
        .zip(units)
        .map(|(part, unit)| part * unit)
        .sum();
    Some(days.unwrap_or(0) * 86_400 + clock_seconds)
}

/// Formats a time limit as `D-H:M:S`, rounded up to a minute as Slurm does.
pub fn format_duration(seconds: u64) -> String {
    let minutes = seconds.div_ceil(60);
    let (days, hours) = (minutes / 1440, minutes / 60 % 24);
    format!("{days}-{hours:02}:{:02}:00", minutes % 60)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_format_is_parsed_and_limits_round_up() {
        let inputs = ["10", "10:05", "1:02:03", "2-3", "2-3:04", "2-03:04:05"];
        let seconds = [600, 605, 3723, 183_600, 183_840, 183_845];
        assert_eq!(inputs.map(parse_duration), seconds.map(Some));
        for text in ["", "UNLIMITED", "-1", "+1", "1:", "1:2:3:4", "1-2-3", "1.5"] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
        let mut rng = fastrand::Rng::with_seed(1);
        for seconds in (0..1000).map(|_| rng.u64(..10_000_000)) {
            assert_eq!(
                parse_duration(&format_duration(seconds)),
                Some(seconds.next_multiple_of(60))
            );
        }
    }
}
