import js from "@eslint/js";
import ts from "typescript-eslint";

const markup = "Whatever a rank or a user wrote is text, never markup.";

export default ts.config(js.configs.recommended, ...ts.configs.strict, {
  rules: {
    eqeqeq: "error",
    "no-restricted-syntax": [
      "error",
      { selector: "JSXAttribute[name.name='dangerouslySetInnerHTML']", message: markup },
      { selector: "MemberExpression[property.name='innerHTML']", message: markup },
    ],
  },
});
