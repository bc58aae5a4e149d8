//! Whose code a function of Go is.

use crate::runtimes::Author;

/// The first part of each path of the standard library. A module's own path need have no dot in it,
/// so that does not tell them apart.
const STANDARD: &str = "archive bufio bytes cmp compress container context crypto database debug \
    embed encoding errors expvar flag fmt go hash html image index io iter log maps math mime net \
    os path plugin reflect regexp slices sort strconv strings sync syscall testing text time \
    unicode unique vendor weak";
/// What the path of a dependency's source has in it, with `-trimpath` or without.
const DEPENDENCIES: [&str; 2] = ["@v", "/vendor/"];

/// None for the runtime, and for what cgo or the compiler has written.
pub fn of(function: &str, file: &str) -> Option<Author> {
    let root = function.split(['/', '.']).next()?;
    if !file.ends_with(".go")
        || file.ends_with("_cgo_gotypes.go")
        || ["runtime", "internal"].contains(&root)
    {
        return None;
    }
    // `go.uber.org/zap` is no part of the standard library, but a library all the same.
    let is_library = STANDARD.split(' ').any(|it| it == root)
        || DEPENDENCIES.iter().any(|part| file.contains(part));
    Some(if is_library {
        Author::Library
    } else {
        Author::Application
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_application_is_told_from_its_libraries() {
        let application = Some(Author::Application);
        let library = Some(Author::Library);
        for (function, file, author) in [
            ("main.remember", "/src/main.go", application),
            ("shop/cart.(*Cart).Add", "shop/cart/cart.go", application),
            ("encoding/json.Marshal", "encoding/json/encode.go", library),
            (
                "a.org/lru.New",
                "/go/pkg/mod/a.org/lru@v1.0.0/lru.go",
                library,
            ),
            ("runtime.malg", "/go/src/runtime/proc.go", None),
            ("main._Cfunc_open", "_cgo_gotypes.go", None),
            ("parse", "/src/parse.c", None),
        ] {
            assert!(of(function, file) == author, "{function}");
        }
    }
}
