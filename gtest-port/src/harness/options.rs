//! The command line.

use std::path::PathBuf;

use wildmatch::WildMatch;

/// Runs rucx's conformance suites. Cases are named TRANSPORT/SUITE.CASE.
#[derive(Clone, clap::Parser)]
#[command(name = "rucx-gtest", version, args_override_self = true)]
pub struct Options {
    /// Runs the cases that match a pattern before the `-` and none after it. Patterns are joined by `:`, and take `*` and `?`
    #[arg(long = "gtest_filter", value_name = "POSITIVE[-NEGATIVE]", env = "GTEST_FILTER")]
    #[arg(default_value = "*", allow_hyphen_values = true)]
    pub filter: String,
    /// Lists the cases in place of running them
    #[arg(long = "gtest_list_tests")]
    pub list: bool,
    /// Runs the cases this many times, each time with the next seed; a negative count means for ever
    #[arg(long = "gtest_repeat", value_name = "COUNT", default_value_t = 1, allow_negative_numbers = true)]
    pub repeat: i64,
    /// Seeds operands, payloads and the simulated transport; 0 picks a seed
    #[arg(long = "gtest_random_seed", value_name = "SEED", env = "GTEST_RANDOM_SEED", default_value_t = 0)]
    pub seed: u64,
    /// Writes a JUnit report to FILE, or into a directory that ends in `/`
    #[arg(long = "gtest_output", value_name = "xml[:FILE]", env = "GTEST_OUTPUT", value_parser = report_path)]
    pub output: Option<PathBuf>,
    /// Stops at the first failure
    #[arg(long = "gtest_fail_fast")]
    pub fail_fast: bool,
    /// Prints only failures and the summary
    #[arg(long = "gtest_brief", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
    #[arg(default_value = "0", value_name = "0|1", action = clap::ArgAction::Set)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    pub brief: bool,
    /// Multiplies the counts of operations: 0.05 suits an emulator, 10 a soak test
    #[arg(long, value_name = "FACTOR", env = "GTEST_SCALE", default_value_t = 1.0, value_parser = positive)]
    pub scale: f64,
    /// Runs the fault suites at their full sizes, which takes minutes and 9 GiB of memory
    #[arg(long)]
    pub full: bool,
    /// Also runs the suites whose names begin with ucp_gpu_, which need a GPU or scripts/cuda-stand-in
    #[arg(long)]
    pub gpu: bool,
    /// Fails a case that takes longer
    #[arg(long, value_name = "SECONDS", env = "GTEST_TIMEOUT", default_value_t = 120.0, value_parser = positive)]
    pub timeout: f64,
    /// The case that this process is part of.
    #[arg(long, hide = true)]
    pub inside: Option<String>,
    /// The role that this process plays in that case.
    #[arg(long, hide = true)]
    pub role: Option<String>,
}

impl Options {
    /// Whether the filter takes a case.
    pub fn selects(&self, name: &str) -> bool {
        let (positive, negative) = self.filter.split_once('-').unwrap_or((&self.filter, ""));
        let any = |patterns: &str| patterns.split(':').any(|pattern| WildMatch::new(pattern.trim()).matches(name));
        (positive.trim().is_empty() || any(positive)) && !any(negative) && (self.gpu || !name.contains("/ucp_gpu_"))
    }
}

fn positive(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok();
    number.filter(|&number| number > 0.0 && number <= 1e6).ok_or("expected a number above 0, and at most 1000000")
}

fn report_path(text: &str) -> Result<PathBuf, &'static str> {
    let (format, path) = text.split_once(':').unwrap_or((text, ""));
    if !format.trim().eq_ignore_ascii_case("xml") {
        return Err("expected xml or xml:FILE");
    }
    Ok(match path {
        "" => "test_detail.xml".into(),
        directory if directory.ends_with('/') => PathBuf::from(directory).join("rucx-gtest.xml"),
        file => file.into(),
    })
}
