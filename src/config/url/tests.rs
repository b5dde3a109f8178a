//! Tests of parsing URLs in the forms that people and other tools write.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use proptest::prelude::*;

use super::*;

fn server(text: &str) -> ServerUrl {
    match text.parse() {
        Ok(DatabaseUrl::Server(url)) => *url,
        other => panic!("{text}: {:?}", other.err()),
    }
}

fn password(url: &ServerUrl) -> Option<&str> {
    url.password.as_ref().map(|password| password.expose())
}

#[test]
fn a_password_is_read_whole_even_if_it_was_not_escaped() {
    for (text, expected) in [
        ("postgres://u:hun?ter2@h/db", "hun?ter2"),
        ("postgres://u:abc@def@h/db?application_name=a@b", "abc@def"),
        ("mysql://u:a/b#c:d?e=f@h:3306/db", "a/b#c:d?e=f"),
        ("postgres://u:p%40ss@h/db", "p@ss"),
        ("postgres://u:100%de@h/db", "100%de"),
        ("postgres://u@h/db?password=100%sure", "100%sure"),
        ("mariadb://h:3306/db?user=u&password=a?b@c", "a?b@c"),
    ] {
        let url = server(text);
        let read =
            (url.user.as_deref(), password(&url), url.hosts[0].name.as_deref(), url.database.as_deref());
        assert_eq!(read, (Some("u"), Some(expected), Some("h"), Some("db")), "{text}");
    }
}

#[test]
fn each_way_to_ask_for_tls_is_understood() {
    use TlsMode::*;
    for (query, mode) in [
        ("ssl-mode=REQUIRED", Required),
        ("sslMode=VERIFY_IDENTITY", VerifyHost),
        ("sslmode=verify-ca", VerifyAuthority),
        ("ssl_mode=preferred", Preferred),
        ("useSSL=true", Required),
        ("useSSL=false&requireSSL=false", Disabled),
        ("useSSL=true&verifyServerCertificate=true", VerifyAuthority),
        ("tls=true", Required),
        ("ssl_ca=ca.pem", VerifyAuthority),
        ("sslmode=require&sslrootcert=ca.pem", VerifyAuthority),
        ("ssl-cert=me.pem&ssl-key=me.key", Required),
    ] {
        for scheme in ["postgres", "mysql", "mariadb"] {
            assert_eq!(server(&format!("{scheme}://h/db?{query}")).tls.mode, Some(mode), "{query}");
        }
    }
}

#[test]
fn hosts_come_from_the_authority_or_from_parameters() {
    for (text, expected) in [
        ("postgres://a:1,[::1]:2,c/db", "a:1 ::1:2 c:0"),
        ("postgres:///db?host=a,b&port=7", "a:7 b:7"),
        ("postgres:///db?port=7,8&host=a,b", "a:7 b:8"),
        ("postgres://%2Frun%2Fpostgresql/db", "/run/postgresql:0"),
    ] {
        let describe = |host: &Host| format!("{}:{}", host.name.as_ref().unwrap(), host.port.unwrap_or(0));
        assert_eq!(server(text).hosts.iter().map(describe).collect::<Vec<_>>().join(" "), expected);
    }
}

#[test]
fn what_cannot_take_effect_is_refused_by_name() {
    for (text, cause) in [
        ("mysql://h/db?compress=true", "\"compress\""),
        ("mysql://h/db?password=x&serverTimezone=UTC", "serverTimezone"),
        ("mysql://h/db?application_name=x", "\"application_name\""),
        ("postgres://h/db?connection_limit=5", "fusee.dataSource.maxConnections"),
        ("postgres://h/db?sslmode=yes", "sslmode"),
        ("postgres://h/db?target_session_attrs=standby", "target_session_attrs"),
        ("mysql://h/db?useSSL=false&sslMode=REQUIRED", "sslMode"),
        ("mysql://h/db?ssl_mode=preferred&ssl_ca=ca.pem", "ssl_ca"),
        ("mysql://h/db?unix_socket=/run/mysqld", "unix_socket"),
        ("mysql://a,b/db?unix_socket=/s", "one host"),
        ("mysql://h/db;useSSL=true", "parameters follow a ?"),
        ("postgres://h:5432/db?colour=a@b", "two ways"),
        ("postgres://app:secret/db", "@host"),
        ("jdbc:postgresql://h/db", "jdbc:"),
    ] {
        let message = text.parse::<DatabaseUrl>().err().expect(text).to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}

/// Generates passwords from URL punctuation and from letters that no URL or message has, so that any leaked part can be
/// recognised.
fn any_password() -> impl Strategy<Value = String> {
    "([0-9]{0,4}[ -/:-@\\[-`]{0,2}[XZÉ]{2}){1,5}[ -/:-@]{0,2}"
}

const SHAPES: [&str; 9] = [
    "postgres://app:{}@db.example/app",
    "postgres://app:{}@one:5432,two:5433/app?sslmode=require&application_name=a@b",
    "postgres://app@db.example:5432/app?password={}",
    "postgres://db.example/app?password={}&user=app",
    "postgres://db.example/app?sslpassword={}",
    "mysql://app:{}@db.example:3306/app?nonsense=1",
    "mariadb://db.example:3306/app?pwd={}",
    "jdbc:mysql://db.example:3306/app?user=app&password={}",
    "oracle://app:{}@db.example/app",
];

proptest! {
    #![proptest_config(crate::testing::seeded(3000))]

    #[test]
    fn no_part_of_a_password_is_shown_or_used_as_anything_else(
        shape in prop::sample::select(&SHAPES[..]),
        password in any_password(),
    ) {
        let text = shape.replace("{}", &password);
        let used = match text.parse::<DatabaseUrl>() {
            Ok(DatabaseUrl::Server(url)) => {
                format!("{url} {:?} {:?} {:?} {:?}", url.user, url.hosts, url.database, url.tls)
            }
            other => format!("{:?}", other.err().expect("a server's URL")),
        };
        for shown in [used, without_passwords(&text), without_passwords(&format!("dump {text} --all"))] {
            prop_assert!(!shown.contains(['X', 'Z', 'É']), "{} shows as {}", text, shown);
        }
    }

    #[test]
    fn an_escaped_password_arrives_unchanged(shape in prop::sample::select(&SHAPES[..4]), text in "\\PC{1,12}") {
        let url = server(&shape.replace("{}", &utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string()));
        prop_assert_eq!(password(&url), Some(&*text));
    }
}
