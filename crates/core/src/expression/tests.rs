use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::*;

fn scope(input: &str) -> Scope {
    Scope::new([("input", Json::parse(input.as_bytes()).unwrap())])
}

fn evaluate(source: &str, input: &str) -> Result<String, String> {
    let expression = Expression::parse(source).map_err(|error| error.to_string())?;
    expression.check_names(&[Known { name: "input", fields: None }]).map_err(|error| error.to_string())?;
    expression.json(&scope(input)).map(|value| value.to_string()).map_err(|failed| failed.message)
}

#[test]
fn arithmetic_is_exact_and_mixes_whole_and_decimal_numbers() {
    for (source, input, result) in [
        ("input + 1", "250", "251"),
        ("int(input * 100.0)", "19.99", "1999"),
        ("int(input * 100.0)", "20", "2000"),
        ("input * 100", "100.00", "10000"),
        ("100 * input", "19.99", "1999"),
        ("input + 0.2", "0.1", "0.3"),
        ("input - 1u", "0", "-1"),
        ("input + 1", "9223372036854775807", "9223372036854775808"),
        ("input + 1", "18446744073709551615", "18446744073709551616"),
        ("input - 25000000000000000000", "25000000000000000001", "1"),
        ("input / 1e18", "25000000000000000001", "25.000000000000000001"),
        ("[input / 2, input / 2.0, -input / 2, input % 2]", "7", "[3,3.5,-3,1]"),
        ("input * 100 / 3 * 3", "1.00", "100"),
        ("input % 0.05", "19.99", "0.04"),
        ("[-input, -19.90, - -input, .5, 1E+2]", "19.90", "[-19.90,-19.90,19.90,0.5,1E+2]"),
        ("-9223372036854775808 == input", "-9223372036854775808", "true"),
        ("[round(input / 3, 2), round(input), round(-input, 0), round(1, 2)]", "2.5", "[0.83,3,-3,1.00]"),
        ("[round(input * 15 / 100, 2), round([4, 5][input / 10]), input / 10]", "19", "[2.85,5,1]"),
        ("[round(input, 2), round(-0.001, 2)]", "1.005", "[1.01,0.00]"),
        ("[int(input), int(-input), uint(input), string(input)]", "19.90", r#"[19,-19,19,"19.90"]"#),
        ("[double(input), double(input) / 2, int(input), double('+05.50')]", r#""7""#, "[7,3.5,7,5.5]"),
        ("int(input) + 1", r#""25000000000000000001""#, "25000000000000000002"),
        ("[type(input) == double, type(25000000000000000001) == int]", "1.5", "[true,true]"),
        ("input.map(n, n * 2).filter(n, n > 2.5)", "[1, 1.25, 1.5, 2]", "[3,4]"),
        ("input.exists_one(n, n == 1.5) && input.all(n, 0 < n)", "[1, 1.50]", "true"),
        (
            "[['a', 'b'][input], {1: 'x'}[input], input in {1: 2}, 1.5 in {1: 2}]",
            "1.0",
            r#"["b","x",true,false]"#,
        ),
        ("2 * optional.of(input).orValue(0) + 0.5", "1.5", "3.5"),
        (
            "'1.10' + \"\\\"2.20\" + r'\\' + '''3.30''' + string(4.40) // 5.5 '",
            "0",
            r#""1.10\"2.20\\3.304.40""#,
        ),
        (
            "[input.preço, has(input.ação), input.v1e5, 0x10]",
            r#"{"preço": 1.10, "v1e5": 2}"#,
            "[1.10,false,2,16]",
        ),
        ("string(timestamp(input) + duration('1h'))", "0", r#""1970-01-01T01:00:00Z""#),
        ("[[1] + [input], 'a' < 'b', input == 'a', input != null]", "2.0", "[[1,2.0],true,false,true]"),
    ] {
        assert_eq!(evaluate(source, input).as_deref(), Ok(result), "{source} on {input}");
    }
}

#[test]
fn a_comparison_sees_every_digit() {
    let input = r#"{"big": 9007199254740993, "near": 9007199254740992.0, "one": 1.00}"#;
    for source in [
        "input.big > input.near && input.near < input.big && input.big != input.near",
        "1 == input.one && input.one == 1 && input.one <= 1u && 1 >= input.one",
        "[1] == [input.one] && {'a': [1]} == {'a': [input.one]} && {'a': 1} != {'b': input.one}",
        "1 in [input.one] && input.one in [2, 1] && !(input.big in [input.near])",
        "optional.of(1) == optional.of(input.one)",
        "0.1 + 0.2 == 0.3 && 12345678901234567.89 != 12345678901234567.88",
    ] {
        assert_eq!(evaluate(source, input).as_deref(), Ok("true"), "{source}");
    }
}

#[test]
fn what_cannot_be_computed_fails() {
    for (source, input, cause) in [
        ("input / 0.0", "1.5", "division by zero"),
        ("input / 0", "1", "division by zero"),
        ("input % 0.0", "1", "division by zero"),
        ("{'share': input / 3}", "10.0", "about 3.333333 has no exact decimal form"),
        ("string(input / 3)", "10.0", "round it"),
        ("input + 1", "1e999999999", "limit of 1000 digits"),
        ("input < 1", "1e-99999999999999999999", "limit of 1000 digits"),
        ("input * input * input", "1e400", "limit of 1000 digits"),
        ("double(input)", r#""NaN""#, "not a number"),
        ("double(input)", r#""1,50""#, "not a number"),
        ("int(input)", r#""19.99""#, "int"),
        ("uint(input)", "-1.5", "does not fit"),
        ("input * 2", r#""19.99""#, "cannot multiply string and int"),
        ("input > 1.5", "null", "cannot compare null_type and double"),
        ("[1][input]", "0.5", "whole number"),
        ("{input: 1}", "0.5", "failed"),
        ("timestamp(input)", "0.5", "failed"),
        ("round(input, -1)", "0.5", "from 0 to"),
    ] {
        let error = evaluate(source, input).expect_err(source);
        assert!(error.contains(cause), "{source}: {error}");
    }
}

/// A decimal, in any of JSON's spellings.
fn any_number(rng: &mut StdRng) -> String {
    let digits = |rng: &mut StdRng, most| {
        String::from_iter((0..rng.random_range(1..=most)).map(|_| char::from(rng.random_range(b'0'..=b'9'))))
    };
    match rng.random_range(0..8) {
        0 => return serde_json::to_string(&(rng.random::<f64>() * 1000.0)).unwrap(),
        1 => {
            return (i128::from([i64::MIN, i64::MAX][rng.random_range(0..2)]) + rng.random_range(-2..3))
                .to_string();
        }
        _ => {}
    }
    let whole = digits(rng, 30);
    let whole = whole.trim_start_matches('0');
    let sign = if rng.random_bool(0.3) { "-" } else { "" };
    let fraction = if rng.random_bool(0.6) { format!(".{}", digits(rng, 25)) } else { String::new() };
    let exponent =
        ["e", "E", "e-", "E+"].get(rng.random_range(0..12)).map(|mark| format!("{mark}{}", digits(rng, 2)));
    format!("{sign}{}{fraction}{}", if whole.is_empty() { "0" } else { whole }, exponent.unwrap_or_default())
}

fn seeds() -> impl Iterator<Item = (u64, StdRng)> {
    let count = std::env::var("ESTORNO_TEST_SEEDS").map_or(1000, |count| count.parse().unwrap());
    (0..count).map(|seed| (seed, StdRng::seed_from_u64(seed)))
}

#[test]
fn any_number_that_is_carried_keeps_its_digits() {
    for (seed, mut rng) in seeds() {
        let n = any_number(&mut rng);
        let input = format!(r#"{{"n":{n},"list":[{{"n":{n}}}]}}"#);
        let carried = evaluate("[input.n, input.list.map(x, x.n)[0], input.list, string(input.n)]", &input);
        assert_eq!(carried, Ok(format!(r#"[{n},{n},[{{"n":{n}}}],"{n}"]"#)), "seed {seed}");
        let literal = evaluate(&n, "0").unwrap();
        assert!(literal == n || n == "-0", "seed {seed}: {n} became {literal}");
    }
}

#[test]
fn arithmetic_on_any_numbers_can_be_taken_back() {
    for (seed, mut rng) in seeds() {
        let input = format!("[{}, {}]", any_number(&mut rng), any_number(&mut rng));
        let laws = "input[0] + input[1] - input[1] == input[0] && double(string(input[0] * input[1])) == input[1] * input[0]
            && (input[1] == 0 || double(input[0]) / input[1] * input[1] == input[0])
            && (input[0] < input[1]) == (input[0] - input[1] < 0)";
        assert_eq!(evaluate(laws, &input).as_deref(), Ok("true"), "seed {seed}: {input}");
    }
}

/// Whole cents in an `i128` are the reference, so it shares no code with the arithmetic.
#[test]
fn arithmetic_on_amounts_agrees_with_whole_cents() {
    let amount = |cents: i128| {
        format!("{}{}.{:02}", if cents < 0 { "-" } else { "" }, cents.abs() / 100, cents.abs() % 100)
    };
    for (seed, mut rng) in seeds() {
        let [a, b] = [(); 2].map(|()| i128::from(rng.random::<i64>() >> rng.random_range(0..60)));
        let (input, parts) = (format!("[{}, {}]", amount(a), amount(b)), rng.random_range(1..100));
        let source = format!(
            "[input[0] * 100, round(input[0] + input[1], 2), round(input[0] / {parts}, 2), input[0] < input[1]]"
        );
        let share = (2 * a + a.signum() * parts) / (2 * parts);
        let expected = format!("[{a},{},{},{}]", amount(a + b), amount(share), a < b);
        assert_eq!(evaluate(&source, &input), Ok(expected), "seed {seed}: {input}");
    }
}

#[test]
fn only_the_expressions_own_text_names_variables() {
    let expression = Expression::parse_with_variables("['k=${KEY}', input]").unwrap();
    let text = expression.unresolved(&expression.json(&scope(r#""${KEY}""#)).unwrap().to_string());
    assert_eq!(text.fill(|_| Ok("hidden".into())).unwrap(), r#"["k=hidden","${KEY}"]"#);
    for source in ["${KEY}", "[0.5, 0.${KEY}]", "${KEY}.5"] {
        assert!(
            Expression::parse_with_variables(source).unwrap_err().message().contains("inside quotes"),
            "{source}"
        );
    }
}

#[test]
fn a_failure_names_the_expression_and_the_key() {
    for source in ["input.euros", "input['euros']", "input.euros * 1.5"] {
        let failed = Expression::parse(source).unwrap().json(&scope("{}")).unwrap_err();
        assert_eq!(failed.missing_key.as_deref(), Some("euros"));
        assert!(failed.message.contains(source));
    }
}

#[test]
fn deep_nesting_is_refused() {
    assert!(Expression::parse(&format!("{}1{}", "[".repeat(1000), "]".repeat(1000))).is_err());
    let sum = |terms| evaluate(&vec!["1.0"; terms].join("+"), "0");
    assert!(sum(1000).is_err());
    assert_eq!(sum(32).unwrap(), "32");
}

#[test]
fn work_past_the_budget_fails_whatever_it_is_spent_on() {
    let input = format!(r#"{{"list": {:?}, "text": "{}"}}"#, Vec::from_iter(0..2000), "x".repeat(1 << 20));
    let scope = Scope::new([("input", Json::parse(input.as_bytes()).unwrap())]);
    let sources = [
        "input.list.map(a, input.list)",
        "input.list.map(a, {'copy': input.text})",
        "input.list.all(a, size(input.text + input.text) > 0)",
        "input.list.all(a, input.text == input.text)",
        "input.list.exists(a, input.text.contains('y')) || true",
        "input.list.all(a, input.list.all(b, input.list.all(c, input.text.startsWith('x'))))",
        "[input.text].map(a, [a, a, a, a]).map(a, [a, a, a, a]).map(a, [a, a, a, a]).map(a, [a, a, a, a])",
    ];
    for source in sources {
        let expression = Expression::parse(source).unwrap();
        assert!(briefly(|| expression.json(&scope)).is_none(), "{source}");
        assert!(expression.json(&scope).unwrap_err().message.contains("over its budget"), "{source}");
    }
    let usual = Expression::parse("size(input.list.filter(a, a % 2 == 0))").unwrap();
    assert_eq!(usual.text(&scope).unwrap(), "1000");
}
