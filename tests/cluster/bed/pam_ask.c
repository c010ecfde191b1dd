/* A PAM module that asks one user for one answer: pam_ask.so USER PROMPT ANSWER.
 * Debian's own modules cannot ask for a verification code. The declarations are
 * written out so that building needs no libpam0g-dev. */
#include <string.h>

enum { PAM_SUCCESS = 0, PAM_AUTHTOK = 6, PAM_AUTH_ERR = 7, PAM_IGNORE = 25 };
int pam_get_user(void *pam, const char **user, const char *prompt);
int pam_get_authtok(void *pam, int item, const char **answer, const char *prompt);

int pam_sm_authenticate(void *pam, int flags, int argc, const char **argv) {
    const char *user, *answer;
    if (argc != 3 || pam_get_user(pam, &user, NULL) || strcmp(user, argv[0])) return PAM_IGNORE;
    if (pam_get_authtok(pam, PAM_AUTHTOK, &answer, argv[1]) || !answer) return PAM_AUTH_ERR;
    return strcmp(answer, argv[2]) ? PAM_AUTH_ERR : PAM_SUCCESS;
}

int pam_sm_setcred(void *pam, int flags, int argc, const char **argv) { return PAM_SUCCESS; }
